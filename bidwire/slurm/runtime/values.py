"""Reads the values of options that both a job and its steps have."""

from __future__ import annotations

import re
import signal
from typing import Mapping, NamedTuple

from .arguments import Option
from .refusal import Refusal

# From a stop's SIGTERM to SIGKILL, as in Slurm.
KILL_WAIT_S = 30.0
_LIMIT = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,8}(?::[0-9]{1,8}){0,2})")
_GPUS = re.compile(r"(?:(?![0-9]+\Z)([^:]+)(?::|\Z))?([0-9]{1,6})?")


class Gpus(NamedTuple):
    number: int = 0
    model: str = ""


class GpuRequest(NamedTuple):
    in_all: Gpus
    per_node: Gpus
    per_task: Gpus


def gpu_request(options: Mapping[str, Option]) -> GpuRequest:
    in_all, per_node, per_task = (
        _gpus(options[name], options[name].value) if name in options else Gpus()
        for name in ("gpus", "gpus-per-node", "gpus-per-task")
    )
    if "gres" in options:
        per_node = max(per_node, _gres(options["gres"], options["gres"].value.split(",")))
    if "tres-per-task" in options:
        option = options["tres-per-task"]
        parts = [part for part in option.value.replace("=", ":").split(",") if not part.startswith("cpu:")]
        per_task = max(per_task, _gres(option, parts))
    return GpuRequest(in_all, per_node, per_task)


def cpus_per_task(options: Mapping[str, Option]) -> int:
    """0 if none is given."""
    if "cpus-per-task" in options:
        return options["cpus-per-task"].number()
    tres = options.get("tres-per-task")
    found = tres and re.search(r"\bcpu[=:]([0-9]{1,6})", tres.value)
    return int(found[1]) if found else 0


def _gres(option: Option, parts: list[str]) -> Gpus:
    found = []
    for part in parts:
        name, _, rest = re.sub(r"\Agres[:/]", "", part).partition(":")
        if name == "gpu":
            found.append(_gpus(option, rest or "1"))
        elif name in ("shard", "mps"):
            raise option.refusal("ask for a share of a GPU with `bidwire submit --gpu 0.25`")
        elif name.lower() not in ("none", ""):
            raise option.refusal(f"the nodes count GPUs, and no {name!r}: leave that out")
    if len(found) > 1:
        raise option.refusal("a job's GPUs are all of one kind: name one")
    return found[0] if found else Gpus()


def _gpus(option: Option, text: str) -> Gpus:
    found = _GPUS.fullmatch(text)
    if not (text and found) or "," in text:
        raise option.refusal(
            "write a number of GPUs, as in gpu:2, or one model and a number, as in gpu:a100:2"
        )
    return Gpus(int(found[2] or 1), found[1] or "")


def limit_s(option: Option) -> int | None:
    """In whole minutes, as Slurm keeps it. None is no limit."""
    if option.value.upper() in ("-1", "INFINITE", "UNLIMITED"):
        return None
    if not (found := _LIMIT.fullmatch(option.value)):
        raise option.refusal(
            "write MINUTES, MINUTES:SECONDS, HOURS:MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]"
        )
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(map(int.__mul__, parts, units))
    return -(-seconds // 60) * 60 or None


def bound_gpus(option: Option) -> int | None:
    """How many GPUs `--gpu-bind` shows each task: 0 is all, and None leaves that to --gpus-per-task."""
    text = option.value.replace("verbose,", "")
    if found := re.fullmatch("(?:per_task:([0-9]{1,3})|single:(1))", text):
        return int(found[1] or found[2])
    if text not in ("", "none", "closest"):
        raise option.refusal("give each task its GPUs with --gpus-per-task, or write none")
    return 0 if text == "none" else None


def node_range(option: Option) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", option.value)
    if not (found and 0 < int(found[1]) <= int(found[2] or found[1])):
        raise option.refusal("give a number of nodes, such as 2, or a range, such as 2-4")
    return int(found[1]), int(found[2] or found[1])


def appends(option: Option) -> bool:
    if option.value[:1].lower() not in ("a", "t"):
        raise option.refusal("write append or truncate")
    return option.value[0].lower() == "a"


def is_cyclic(option: Option) -> bool:
    over_nodes = re.split("[:,]", option.value.lower())[0]
    if over_nodes not in ("block", "cyclic", "*", "", "pack", "nopack"):
        raise option.refusal("tasks go to the nodes as block or cyclic: choose one of those")
    return over_nodes == "cyclic"


def signal_named(text: str) -> signal.Signals:
    name = text.upper()
    try:
        return signal.Signals(int(name)) if name.isdigit() else signal.Signals[re.sub("^(SIG)?", "SIG", name)]
    except (KeyError, ValueError):
        raise Refusal(f"{text[:40]!r} is not a signal: name one such as USR1") from None


class EarlySignal(NamedTuple):
    """What `--signal` asks for: it comes `before_s` the time limit."""

    number: signal.Signals
    before_s: int
    to_script: bool


def early_signal(option: Option) -> EarlySignal:
    found = re.fullmatch(r"(?:([BR]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", option.value.upper())
    if not found:
        raise option.refusal("write it as USR1@90, or as B:USR1@90 to signal the script itself")
    try:
        return EarlySignal(signal_named(found[2]), int(found[3] or 60), "B" in (found[1] or ""))
    except Refusal as error:
        raise option.refusal(str(error)) from None


def exported(option: Option | None, own: Mapping[str, str]) -> tuple[bool, dict[str, str]]:
    """Whether `--export` passes all of `own` on, and the variables that it names."""
    everything, named = option is None, {}
    # A comma in quotes is part of a value.
    for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", option.value if option else ""):
        name, equals, value = item.partition("=")
        if equals and name:
            named[name] = value[1:-1] if re.fullmatch(r"""(["']).*\1""", value, re.DOTALL) else value
        elif name.upper() == "ALL":
            everything = True
        elif name in own:
            named[name] = own[name]
    return everything, named
