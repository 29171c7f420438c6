"""Reads a job's `env`, and fills in the $NAME in its values: from the job, the task or the caller."""

import operator
import os
import re
from collections.abc import Callable, Mapping

from bidwire.jobfile.values import NullWord, inside, kind_of, text
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_check import MAX_ARGUMENT_BYTES, check_env
from bidwire_shared.model.task_env import NODE_VARIABLES, REFERENCE, as_template
from bidwire_shared.model.units import format_size
from bidwire_shared.model.volumes import VARIABLE_PREFIX

# What these hold depends on where the task runs.
_OF_THE_TASK = NODE_VARIABLES | {"PATH", "HOME", "TMPDIR"}
_MAX_CHAIN = 16
_NAME = r"[A-Za-z]\w*+"
# As in a shell, `\$` is a dollar sign, and `\\` before one a backslash. `$$` stays, as in passwords.
# `~/` is the home at the start and after a colon, as in a shell's assignment.
_PIECE = re.compile(
    r"(?P<escaped>(?:\\\\)*+\\\$|(?:\\\\)++(?=\$)|(?<![^:])(?:\\\\)*+\\~/)|\\++|(?P<home>(?<![^:])~(?=/))"
    rf"|\$\$++|\$(?P<bare>{_NAME})|\$\{{(?P<braced>{_NAME})(?::-(?P<default>[^{{}}]*+))?\}}"
    rf"|(?P<other>\$\{{{_NAME})|(?P<command>\$\(|`(?=[^`]++`))|\$",
    re.ASCII,
)


class Verbatim(str):
    """A value in which nothing is filled in, such as one that was copied from the caller."""


class FromCaller(str):
    """In another scheduler's file, whose other values are `Verbatim`: a `${NAME}` or `${NAME:-default}`."""


def variables(value: object) -> dict[str, str]:
    """Names keep their case, since programs tell http_proxy from HTTP_PROXY."""
    if not isinstance(value, Mapping):
        raise InputError(f"expected a map from names to values, such as LR: 0.01, but found {kind_of(value)}")
    env = {text(key): "" for key in value}
    check_env(env)
    for key, item in zip(env, value.values(), strict=False):
        with inside(key):
            env[key] = item if isinstance(item, Verbatim | NullWord) else text(item)
    return env


def resolve(typed: Mapping[str, str], warn: Callable[[str], None]) -> tuple[dict[str, str], tuple[str, ...]]:
    """A JobSpec's `env` and `env_templates`. No message shows a value, which may be a secret."""
    if taken := sorted(NODE_VARIABLES & typed.keys()):
        fix = "ask for GPUs with --gpu" if "CUDA_VISIBLE_DEVICES" in taken else "choose another name"
        raise InputError(f"env: the node sets {', '.join(taken)} for each task, so the job cannot: {fix}")
    resolver = _Resolver(typed, warn)
    env = {name: resolver.template(name, ()) for name in typed}
    templates = tuple(name for name, value in env.items() if any(REFERENCE.findall(value)))
    return {n: value if n in templates else value.replace("$$", "$") for n, value in env.items()}, templates


def write_variables(spec: JobSpec) -> dict[str, str]:
    """The values that `resolve` reads back unchanged."""

    def written(name: str, value: str) -> str:
        pieces = REFERENCE.split(value if name in spec.env_templates else as_template(value))
        texts, references = [pieces[0]], []
        for reference, after in zip(pieces[1::2], pieces[2::2], strict=True):
            if reference:
                references.append(f"${{{reference}}}")
                texts.append(after)
            else:
                texts[-1] += f"${after}"
        escaped = (re.sub(r"\\*+\$|\\++\Z", _escape, part) for part in texts[:-1])
        last = re.sub(r"\\*+\$", _escape, texts[-1])
        whole = "".join(map(operator.add, escaped, references)) + last
        return re.sub(r"(?<![^:])\\*+~/", _escape, whole)

    return {name: written(name, value) for name, value in spec.env.items()}


def _escape(found: re.Match[str]) -> str:
    return re.sub(r"[\\$~]", r"\\\g<0>", found[0])


class _Resolver:
    def __init__(self, typed: Mapping[str, str], warn: Callable[[str], None]) -> None:
        self._typed, self._warn = typed, warn
        self._done: dict[str, str] = {}

    def template(self, name: str, chain: tuple[str, ...]) -> str:
        if name in chain or len(chain) > _MAX_CHAIN:
            raise InputError(f"env: {' -> '.join((*chain, name))} goes in a circle or too far: write one out")
        if name not in self._done:
            self._done[name] = self._read(name, self._typed[name], (*chain, name))
        return self._done[name]

    def _read(self, name: str, value: str, chain: tuple[str, ...]) -> str:
        if isinstance(value, Verbatim):
            return as_template(value)
        if isinstance(value, NullWord) and not value:
            self._warn(f'env: {name} is empty: write ${{{name}}} to take yours, or "" to leave it empty')
        size = 0

        def fill(found: re.Match[str]) -> str:
            nonlocal size
            piece = self._piece(name, found, chain)
            if (size := size + len(piece)) > 2 * MAX_ARGUMENT_BYTES:
                raise InputError(f"env: {name} is above the limit of {format_size(MAX_ARGUMENT_BYTES + 1)}")
            return piece

        return _PIECE.sub(fill, value)

    def _piece(self, name: str, found: re.Match[str], chain: tuple[str, ...]) -> str:
        if found["other"]:
            raise InputError(
                f"env: {name} has a ${{…}} that only a shell reads: write ${{NAME}} or ${{NAME:-default}},"
                " or \\$ for a dollar sign"
            )
        if found["home"]:
            return "${HOME}"
        if found["command"] and not isinstance(found.string, FromCaller):
            self._warn(
                f"env: {name} has a $(…) or `…`, which no shell runs here, so that stays as typed:"
                " give its output, or set the variable in the command"
            )
        if found["escaped"]:
            return as_template(re.sub(r"\\(.)", r"\1", found[0]))
        if not (other := found["bare"] or found["braced"]):
            return as_template(found[0])
        is_whole = found[0] == found.string
        if other != name and other in self._typed:
            return self.template(other, chain)
        # PATH=/opt/x:$PATH adds to the task's, and TOKEN=$TOKEN is the caller's.
        if not is_whole if other == name else other in _OF_THE_TASK or other.startswith(VARIABLE_PREFIX):
            return f"${{{other}}}"
        if found["default"] is not None:
            return as_template(os.environ.get(other) or found["default"])
        if other in os.environ:
            return as_template(os.environ[other])
        if found["braced"] or (is_whole and other.isupper()):
            raise InputError(
                f"env: {name} takes ${other} from here, and that is not set: export it,"
                f" give --env {name}=VALUE, or write \\$ for a dollar sign"
            )
        # In the middle of a word, as in pa$sword, the name may be a part of a secret.
        is_name = other.isupper() or not found.string[found.start() - 1 : found.start()].isalnum()
        what = f"${other[:100]}, which" if is_name else "a $ before a name that"
        self._warn(f"env: {name} has {what} is no variable here, so that stays as typed")
        return as_template(found[0])
