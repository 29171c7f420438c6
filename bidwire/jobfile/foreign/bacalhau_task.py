"""Translates the parts that both forms of a Bacalhau job have: engine, variables, resources and nodes."""

import posixpath
import re
from decimal import Decimal
from typing import Any

from bidwire.jobfile.fields import RESOURCES
from bidwire.jobfile.foreign.bacalhau_files import Source, source_of, with_sources
from bidwire.jobfile.foreign.environment import Environment
from bidwire.jobfile.foreign.gpu_models import is_model_label, models_of
from bidwire.jobfile.foreign.plain_fields import plain_fields
from bidwire.jobfile.foreign.unsupported import Unsupported, refusal, required, selector_text, words
from bidwire.manifests.field import Field
from bidwire_shared.errors import InputError
from bidwire_shared.model.selectors import Operator, Selector
from bidwire_shared.model.task_env import as_template
from bidwire_shared.model.units import parse_gpu, quoted

_OPERATORS: dict[str, Operator] = {
    "=": "in",
    "==": "in",
    "in": "in",
    "!=": "notin",
    "notin": "notin",
    "exists": "exists",
    "!": "absent",
    "gt": ">",
    "lt": "<",
}
# The labels that Bacalhau gives each node, by their names here.
_LABELS = {"Architecture": "arch", "Operating-System": "os"}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) *(?:([kmgtp])(i?))?b?", re.IGNORECASE)


def engine_of(
    kind: Field, params: Field, sources: list[Source], env: Environment, unsupported: Unsupported
) -> dict[str, Any]:
    engine = required(kind).lower()
    if engine not in ("docker", "wasm"):
        raise refusal(kind, f"there is no engine {quoted(kind.text())}: use docker or wasm")
    read_variables(params["EnvironmentVariables"], env, unsupported)
    if engine == "docker":
        unsupported.sift(params, "Image Entrypoint Parameters EnvironmentVariables WorkingDirectory")
        return {
            **with_sources(sources),
            **plain_fields(env.given, unsupported, image=params["Image"], workdir=params["WorkingDirectory"]),
            "entrypoint": words(params["Entrypoint"]),
            "command": words(params["Parameters"]),
        }
    refused = {"ImportModules": "link them into one module"}
    unsupported.sift(params, "EntryModule Entrypoint Parameters EnvironmentVariables", "", refused)
    if params["Entrypoint"].text() not in ("", "_start"):
        unsupported.refuse(params["Entrypoint"], "a module starts at _start")
    entry = params["EntryModule"]
    if entry.is_map():
        document = with_sources([source_of(entry, True, unsupported, "module"), *sources])
        module = document["inputs"][0]["target"]
    else:
        document, module = with_sources(sources), required(entry)
        # A download lies inside its target, and Bacalhau takes a folder's only file for the module.
        inside = [
            item["target"] for item in document["inputs"] if posixpath.dirname(item["target"]) == module
        ]
        module = inside[0] if len(inside) == 1 else module
    return document | {"module": module, "command": words(params["Parameters"])}


def read_variables(field: Field, env: Environment, unsupported: Unsupported, of_node: bool = False) -> None:
    """A map, or a list of NAME=VALUE. With `of_node`, env:NAME means that variable of the node."""

    def read(item: Field, name: str, value: str) -> None:
        if of_node and value.startswith("env:"):
            env.take(item, name, "the node's variable", value.removeprefix("env:"))
        else:
            env.set(item, name, as_template(value))

    if field.is_map():
        for name, item in field.items():
            with unsupported.part():
                read(item, name, item.text())
    else:
        unsupported.each(field, lambda item: read(item, *item.text().partition("=")[::2]))


def add_own_variables(document: dict[str, Any], namespace: str, text: str, env: Environment) -> None:
    """Those that Bacalhau gives each task. An image may need its partition, whatever the file says."""
    is_split = document.get("type", "").lower() not in ("ops", "daemon")
    env.templates["BACALHAU_PARTITION_INDEX"] = "${BIDWIRE_TASK_INDEX}" if is_split else "0"
    env.templates["BACALHAU_PARTITION_COUNT"] = "${BIDWIRE_TASK_COUNT}" if is_split else "1"
    others = {
        "BACALHAU_JOB_ID": "${BIDWIRE_JOB_ID}",
        "BACALHAU_EXECUTION_ID": "${BIDWIRE_JOB_ID}-${BIDWIRE_TASK_INDEX}-${BIDWIRE_ATTEMPT}",
        "BACALHAU_NODE_ID": "${BIDWIRE_NODE}",
        "BACALHAU_JOB_NAME": as_template(document.get("name", "")),
        "BACALHAU_JOB_TYPE": as_template(document.get("type") or "batch"),
        "BACALHAU_JOB_NAMESPACE": as_template(namespace or "default"),
    }
    env.templates |= {name: value for name, value in others.items() if name in text}


def needs_of(
    resources: Field, constraints: list[Field], env: Environment, unsupported: Unsupported
) -> dict[str, Any]:
    """The job's `resources` and `select`."""
    found: dict[str, Any] = {}
    with unsupported.part():
        unsupported.sift(resources, "CPU Memory Disk GPU")
        for key in ("cpu", "memory", "disk", "gpu"):
            with unsupported.part():
                if resources[key].text():
                    found[key] = _amount(key, resources[key])
    asks = list(env.listed_gpus())
    select = []
    for item in constraints:
        with unsupported.part():
            selector = _constraint(item, unsupported)
            is_card = re.fullmatch(r"GPU-[0-9]+", selector.key)
            if not is_card and not is_model_label(selector.key, selector.values):
                select.append(selector_text(item, selector))
            elif selector.operator in ("in", "exists"):
                found["gpu_model"] = [model for value in selector.values for model in models_of("", value)]
                asks.append((item, 1))
            else:
                raise refusal(item, "a job lists the GPU models that will do, so name them with `in`")
    if asks and not parse_gpu(found.get("gpu", "0")) and not env.given.has_gpu:
        field, found["gpu"] = max(asks, key=lambda ask: ask[1])
        unsupported.change(field, f"a task sees only GPUs that it asks for, so it takes {found['gpu']}")
    return {"resources": found, "select": select}


def _amount(key: str, field: Field) -> str:
    text = field.text().strip()
    # In Bacalhau a size needs no B, so 250m is megabytes, and one with no unit is bytes.
    if key in ("memory", "disk") and (size := _SIZE.fullmatch(text)):
        power = " kmgtp".index((size[2] or " ").lower())
        text = f"{int(Decimal(size[1]) * (1024 if size[3] else 1000) ** power)}B"
    try:
        RESOURCES[key].read(text)
    except InputError as error:
        raise field.error(str(error)) from None
    return text


def _constraint(item: Field, unsupported: Unsupported) -> Selector:
    typed = unsupported.sift(item, "Key Operator Values")["Operator"]
    if (operator := _OPERATORS.get(typed.text().lower())) is None:
        raise typed.error(f"{quoted(typed.text())} is not an operator: write {', '.join(_OPERATORS)}")
    key = required(item["Key"])
    return Selector(_LABELS.get(key, key), operator, tuple(words(item["Values"])), False, "")


def check_network(network: Field, is_module: bool, unsupported: Unsupported) -> None:
    kind = unsupported.sift(network, "Type Domains Ports")["Type"]
    wanted = kind.text().lower()
    if wanted not in ("", "default", "none", "bridge", "full", "host", "http"):
        raise kind.error(f"{quoted(kind.text())} is not a network: write None, HTTP, Bridge, Host or Full")
    unsupported.change_if_set(network["Domains"], "a task's traffic is not filtered")
    unsupported.change_if_set(network["Ports"], "a container's ports are not published on its node")
    if wanted in ("", "default", "none" if is_module else "bridge"):
        return
    if is_module:
        raise refusal(kind, "a module has no network")
    how = "not the node's own" if wanted in ("full", "host") else "and is not cut off from it"
    unsupported.change(kind, f"the container has its runtime's default network, {how}")
