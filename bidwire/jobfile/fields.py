"""The fields of a job. One line here gives a field its key in files, its flag and its place in JobSpec."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import msgspec

from bidwire.jobfile import (
    inputs,
    requirements,
    spreading,
    sweeps,
    times,
    value_schemas,
    values,
    variables,
    volumes,
)
from bidwire.jobfile.value_schemas import Schema
from bidwire.jobfile.values import is_unset, kind_of, one_of, or_none, parsed_by, suggestion, whole_number
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import ENGINES, MAX_RETRIES, MAX_TASK_NODES, MAX_TASKS, JobType, Placement
from bidwire_shared.model.units import (
    exact_duration,
    exact_size,
    format_milli,
    parse_cpu,
    parse_gpu,
    parse_size,
    quoted,
)

MAX_PRIORITY = 10**9
# Editors find a JSON file's schema under this key.
SCHEMA_KEY = "$schema"

# Values by the names of JobSpec's attributes, and "uploads". A section's value is a Settings too.
Settings = dict[str, Any]


class Field(msgspec.Struct, frozen=True):
    """`target` is the setting that the field gives, and `shape` is its JSON Schema.

    `write` is the inverse of `read`; a field without one is shorthand for another. With `has_paths`, `read`
    also gets the folder at which relative paths start.
    """

    target: str
    read: Callable[..., Any]
    shape: Schema
    metavar: str
    help: str
    write: Callable[[Any], object] | None = lambda value: value
    repeatable: bool = False
    has_paths: bool = False
    flag: str = ""


class Section(msgspec.Struct, frozen=True):
    """Fields under one key. Their flags have no prefix."""

    target: str
    fields: Mapping[str, "Field | Section"]
    help: str


def _milli(milli: int) -> object:
    if milli % 1000 == 0:
        return milli // 1000
    # A float holds fifteen digits exactly.
    return milli / 1000 if milli < 10**15 else format_milli(milli)


def _size(target: str, help: str) -> Field:
    return Field(target, or_none(parsed_by(parse_size), 0), value_schemas.SIZE, "SIZE", help, exact_size)


def _time_limit(target: str, help: str) -> Field:
    return Field(
        target, or_none(values.duration, None), value_schemas.DURATION, "DURATION", help, exact_duration
    )


def _number(target: str, least: int, most: int, help: str) -> Field:
    return Field(target, whole_number(least, most), value_schemas.number(least, most), "N", help)


def _choice(target: str, choices: tuple[str, ...], metavar: str, help: str) -> Field:
    return Field(target, one_of(*choices), {"enum": list(choices)}, metavar, help)


def _list(target: str, read: Callable[[object], Any], metavar: str, help: str, flag: str = "") -> Field:
    return Field(target, read, value_schemas.TEXTS, metavar, help, list, repeatable=True, flag=flag)


RESOURCES = {
    "cpu": Field(
        "cpu_milli",
        parsed_by(parse_cpu),
        value_schemas.AMOUNT,
        "N",
        "CPUs a task: 2, 0.5 or 500m. Default: 1.",
        _milli,
    ),
    "memory": _size("memory_bytes", "Memory a task, also its limit."),
    "disk": _size("disk_bytes", "Disk space a task."),
    "gpu": Field(
        "gpu_milli",
        parsed_by(parse_gpu),
        value_schemas.AMOUNT,
        "N",
        "A share of one GPU (0.5), or whole GPUs.",
        _milli,
    ),
    "gpu_memory": _size("gpu_memory_bytes", "The least memory on each GPU."),
    "gpu_model": _list("gpu_models", values.gpu_models, "MODEL", "GPU models that will do: A100,H100."),
    "volumes": Field(
        "volumes",
        volumes.volumes,
        value_schemas.VOLUMES,
        "NAME=SIZE[:KIND]",
        "A local folder at $BIDWIRE_VOLUME_NAME: part of a shared volume, or a whole ssd or hdd.",
        volumes.write_volumes,
        repeatable=True,
        flag="volume",
    ),
}

FIELDS: dict[str, Field | Section] = {
    "name": Field("name", values.name, value_schemas.TEXT, "NAME", "A name to find the job by."),
    "command": Field(
        "command",
        values.command,
        value_schemas.TEXTS,
        "[--] COMMAND [ARG]...",
        "What each task runs: a list as it is, a string through sh -c.",
        list,
    ),
    "type": _choice(
        "type",
        get_args(JobType),
        "TYPE",
        "batch (the default), service (kept running), or ops and daemon: the same on every node.",
    ),
    "count": _number("count", 1, MAX_TASKS, "How many tasks. Default: 1."),
    "nodes": _number(
        "nodes", 1, MAX_TASK_NODES, "Run each task on this many nodes at once, with its resources on each."
    ),
    "only_rank_0": Field(
        "only_rank_0",
        values.boolean,
        {"type": "boolean"},
        "",
        "Run the command on the first of those nodes alone. Default: only for mpirun and mpiexec.",
    ),
    "matrix": Field(
        "matrix",
        sweeps.matrix,
        value_schemas.MATRIX,
        "NAME=A,B",
        "A task for each combination of values, which stand in for {{NAME}}.",
        sweeps.write_matrix,
        repeatable=True,
    ),
    "each_line": Field(
        "matrix",
        sweeps.each_line,
        value_schemas.TEXT,
        "FILE",
        "A task for each line of a file, which stands in for {{item}}; - is stdin.",
        None,
        has_paths=True,
    ),
    "max_running": Field(
        "max_running",
        or_none(whole_number(1, MAX_TASKS), None),
        value_schemas.or_word(value_schemas.number(1, MAX_TASKS), "none"),
        "N",
        "The most tasks to run at once.",
    ),
    "engine": Field(
        "engine",
        values.engine,
        {"enum": list(ENGINES)},
        "NAME",
        "process, container or wasm. An image or a module implies it.",
    ),
    "image": Field(
        "image", parsed_by(str.strip), value_schemas.TEXT, "IMAGE", "Run in a container of this image."
    ),
    "entrypoint": _list("entrypoint", values.texts, "WORD", "Replace the image's entrypoint, word by word."),
    "module": Field(
        "module", values.local_path, value_schemas.TEXT, "FILE|URL", "Run this WASI module.", has_paths=True
    ),
    "resources": Section("resources", RESOURCES, "What each task needs."),
    "select": Field(
        "select",
        values.selectors,
        value_schemas.TEXTS,
        "SELECTORS",
        "Node labels: 'zone=eu, favour_disk=ssd'.",
        repeatable=True,
    ),
    "min_version": Field(
        "min_version", values.version, value_schemas.TEXT, "VERSION", "The oldest version of node to use."
    ),
    "env": Field(
        "env",
        variables.variables,
        value_schemas.VARIABLES,
        "NAME[=VALUE]",
        "Set a variable, or copy it from here. $NAME in a value is filled in.",
        dict,
        repeatable=True,
    ),
    "secrets": _list("secrets", values.names, "NAME", "Set this variable to your stored secret.", "secret"),
    "workdir": Field(
        "workdir",
        values.local_path,
        value_schemas.TEXT,
        "DIR",
        "The folder in which tasks start.",
        has_paths=True,
    ),
    "requirements": Field(
        "requirements",
        requirements.requirements,
        value_schemas.TEXT,
        "FILE",
        "Run with the Python packages of a requirements.txt, a pyproject.toml or a script's PEP 723 block.",
        lambda found: found.path,
        has_paths=True,
    ),
    "upload": Field(
        "uploads",
        inputs.uploads,
        value_schemas.TEXTS,
        "PATH",
        "Send a file or folder from here to each task's folder; . sends this whole folder.",
        None,
        repeatable=True,
        has_paths=True,
    ),
    "inputs": Field(
        "inputs",
        inputs.inputs,
        value_schemas.INPUTS,
        "[TARGET=]SOURCE",
        "Fetch an https:// or s3:// address, a path on the node, or another job's output (job:JOB/PATH).",
        inputs.write_inputs,
        repeatable=True,
        has_paths=True,
        flag="input",
    ),
    "outputs": _list("outputs", values.outputs, "PATH", "A file or folder to keep from each task.", "output"),
    "mounts": Field(
        "mounts",
        inputs.mounts,
        value_schemas.TEXTS,
        "PATH[:TARGET][:ro]",
        "Let a container see this folder of the node in place.",
        inputs.write_mounts,
        repeatable=True,
        has_paths=True,
        flag="mount",
    ),
    "checkpoint": Field(
        "checkpoint",
        or_none(values.text, ""),
        value_schemas.TEXT,
        "DIR",
        "A folder to save while the task runs, and to put back for its next attempt, on any node.",
    ),
    "checkpoint_every": Field(
        "checkpoint_every_s",
        values.duration,
        value_schemas.DURATION,
        "DURATION",
        "How often to save it. Default: 10m.",
        exact_duration,
    ),
    "publish": Field(
        "publish",
        inputs.publish,
        value_schemas.TEXT,
        "WHERE",
        "Where outputs go: cluster (the default), file:///dir or s3://bucket/prefix.",
        has_paths=True,
    ),
    "verify": Field(
        "verify",
        or_none(spreading.verify, None),
        value_schemas.VERIFY,
        "AGREE/REPLICAS",
        "With 2/3, each task runs on three nodes, and two must agree.",
        msgspec.structs.asdict,
    ),
    "timeout": _time_limit("timeout_s", "The longest an attempt may run, such as 90m or 4d."),
    "queue_timeout": _time_limit("queue_timeout_s", "The longest a task may wait for a node."),
    "idle_timeout": _time_limit(
        "idle_timeout_s", "End a task that has had no client and no GPU use for this long."
    ),
    "stdin": Field(
        "stdin", values.boolean, {"type": "boolean"}, "", "Take standard input from `run` or `attach`."
    ),
    "tty": Field("tty", values.boolean, {"type": "boolean"}, "", "Run on a terminal, for `run` or `attach`."),
    "kill_grace": Field(
        "kill_grace_s",
        values.duration,
        value_schemas.DURATION,
        "DURATION",
        "From the stop signal to SIGKILL. Default: 10s, or 5m with a checkpoint.",
        exact_duration,
    ),
    "stop_signal": Field(
        "stop_signal",
        values.stop_signal,
        value_schemas.TEXT,
        "SIG",
        "The signal that asks a task to stop. Default: TERM.",
    ),
    "retries": _number("retries", 0, MAX_RETRIES, "Further attempts after a failure."),
    "requeue_on": Field(
        "requeue_on",
        or_none(whole_number(1, 255), None),
        value_schemas.or_word(value_schemas.number(1, 255), "none"),
        "CODE",
        "The exit code with which a task asks to be queued again, at no cost in retries.",
    ),
    "notify": Field(
        "notify",
        or_none(values.webhook, ""),
        value_schemas.TEXT,
        "URL",
        "Post to this webhook, such as Slack's or ntfy's, when the job ends.",
    ),
    "on_lost": _choice("on_lost", ("retry", "fail"), "retry|fail", "When a task's node is lost."),
    "priority": _number("priority", -MAX_PRIORITY, MAX_PRIORITY, "Higher goes first among your own jobs."),
    "preemptible": Field(
        "preemptible",
        values.boolean,
        {"type": "boolean"},
        "",
        "Whether tasks may be stopped and queued again to make room. Default: only with a checkpoint.",
    ),
    "after": _list("after", values.dependencies, "JOB", "Start once this job has succeeded."),
    "after_any": _list("after_any", values.dependencies, "JOB", "Start once this job has ended, however."),
    "at": Field(
        "start_at",
        or_none(times.start_time, None),
        value_schemas.TEXT,
        "TIME",
        "Start no earlier: 2026-03-01T14:30, 14:30 or +2h.",
        times.write_time,
    ),
    "cron": Field(
        "cron",
        or_none(times.cron_line, ""),
        value_schemas.TEXT,
        "LINE",
        "Make a new job each time, such as '0 3 * * *'.",
    ),
    "placement": _choice("placement", get_args(Placement), "POLICY", "auto, binpack, spread or balanced."),
    "pools": Field(
        "pools",
        or_none(spreading.pools, None),
        value_schemas.POOLS,
        "auto|NAME[=WEIGHT],...",
        "Split the tasks over pools, by capacity or by weight.",
        spreading.write_pools,
    ),
}

# What other schedulers call a field, where the spelling alone would not lead to it.
_OTHER_WORDS = {
    word: meant
    for meant, words in {
        "'command'": "cmd args script run",
        "'count'": "replicas tasks ntasks array",
        "'nodes'": "nnodes num_nodes",
        "'env'": "environment variables",
        "'after'": "depends_on dependencies dependency needs",
        "'max_running'": "parallelism concurrency",
        "'select'": "labels constraints",
        "'mounts'": "binds",
        "'volumes' under 'resources', or 'mounts'": "volume volumes",
        "'cron'": "schedule",
        "'preemptible'": "requeue spot interruptible",
        "'requirements'": "pip packages venv",
        "'at'": "begin start start_time",
        "'workdir'": "cwd chdir",
        "'timeout'": "time walltime time_limit",
        "'pools'": "queue partition",
    }.items()
    for word in words.split()
}


def add_field(settings: Settings, field: Field, value: object, where: str, folder: str) -> None:
    """`where` names the key or flag in an error. A relative path starts at `folder`."""
    with values.inside(where):
        setting = field.read(value, folder) if field.has_paths else field.read(value)
        if field.target in settings:
            if "item" in setting and "item" in settings[field.target]:
                raise InputError("each_line and the matrix both give {{item}}: rename the matrix's")
            setting = settings[field.target] | setting
    settings[field.target] = setting


def read_fields(
    document: object, folder: str, fields: Mapping[str, Field | Section] = FIELDS, parent: str = ""
) -> Settings:
    """The settings of a job in job-file form."""
    if not isinstance(document, Mapping):
        lead, example = (f"{parent}: expected", next(iter(fields))) if parent else ("expected", "command")
        raise InputError(f"{lead} a map with keys such as {example!r}, but found {kind_of(document)}")
    settings: Settings = {}
    spellings: dict[str, str] = {}
    for typed, value in document.items():
        # Plain spaces only: a key that is indented with no-break spaces was meant for the map above it.
        key = str(typed).strip(" ").lower()
        inside = f" in {parent}" if parent else ""
        if key == SCHEMA_KEY and not parent:
            continue
        if key not in fields:
            raise InputError(f"unknown key {quoted(str(typed))}{inside}: {_likely_fix(key, fields)}")
        if key in spellings:
            raise InputError(
                f"duplicate key {quoted(typed)}{inside}, also written {quoted(spellings[key])}:"
                " remove one of the two"
            )
        spellings[key] = typed
        if is_unset(value):
            continue
        field, where = fields[key], f"{parent}.{key}" if parent else key
        if isinstance(field, Section):
            settings[field.target] = read_fields(value, folder, field.fields, where)
        else:
            add_field(settings, field, value, where, folder)
    return settings


def write_fields(struct: msgspec.Struct, fields: Mapping[str, Field | Section] = FIELDS) -> dict[str, Any]:
    """The inverse of `read_fields`. Defaults are left out."""
    document: dict[str, Any] = {}
    defaults = type(struct)()
    for key, field in fields.items():
        if isinstance(field, Section):
            if section := write_fields(getattr(struct, field.target), field.fields):
                document[key] = section
        elif field.write and (value := getattr(struct, field.target)) != getattr(defaults, field.target):
            document[key] = field.write(value)
    return document


def _likely_fix(key: str, fields: Mapping[str, Field | Section]) -> str:
    if key == "shell":
        return "a command that is one string runs through sh -c, and a list runs as it is"
    if key == "<<":
        return "YAML's merge keys are not read, so write the keys out"
    if fields is FIELDS and key in _OTHER_WORDS:
        return f"did you mean {_OTHER_WORDS[key]}?"
    if key in FIELDS:
        # In TOML, every key below a [table] line belongs to that table.
        return "move it to the top level (in TOML, above the first [table])"
    if fields is FIELDS and (resource := resource_meant(key)):
        return f"did you mean {resource!r} under 'resources'?"
    return suggestion(key, list(fields))


def resource_meant(key: str) -> str | None:
    """By a key that is no field."""
    meant = "memory" if key in ("mem", "ram") else key.removesuffix("s")
    return meant if meant in RESOURCES else None
