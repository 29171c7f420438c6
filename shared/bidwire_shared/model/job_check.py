"""What makes a job acceptable. The requester and `--dry-run` apply the same checks."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

import msgspec

from bidwire_shared.errors import InputError
from bidwire_shared.model.checkpoint_check import check_checkpoint, ranks_error, starts_in_place
from bidwire_shared.model.file_check import check_files, check_path, check_publish, parts_of
from bidwire_shared.model.job import ENGINES, MAX_SPEC_BYTES, MAX_SWEEP_BYTES, JobSpec, PoolShare, Verify
from bidwire_shared.model.requirements import Requirements
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.selectors import parse_selectors
from bidwire_shared.model.task_env import NODE_VARIABLES
from bidwire_shared.model.units import check_gpu_milli, format_size, quoted
from bidwire_shared.model.volume_check import check_volumes
from bidwire_shared.model.webhook import parse_webhook
from bidwire_shared.wire import MAX_SECONDS, encode

if TYPE_CHECKING:
    from semver import Version

# Linux refuses to start a program with an argument or a variable longer than this.
MAX_ARGUMENT_BYTES = 128 * 1024 - 1

_ENV_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# A reference to a registry's image. Podman would also take oci:/path and the like, which read a node's disk.
_IMAGE = r"(?!.*:[/.]|(?:oci|docker)-archive:)[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,511}"
_decode = msgspec.msgpack.Decoder(JobSpec).decode


def check_job(spec: JobSpec) -> None:
    """Raise InputError for a job that could not be stored, or that no node could start."""
    size = _stored_size(spec)
    _check_command(spec)
    if spec.matrix:
        from bidwire_shared.model.sweep_check import check_sweep

        check_sweep(spec)
    if spec.engine != "process" or spec.image or spec.module or spec.entrypoint:
        _check_engine(spec)
    if spec.requirements:
        _check_requirements(spec.requirements, spec.engine)
    check_env(spec.env)
    if not spec.env.keys() >= set(spec.env_templates):
        raise InputError("env_templates names a variable that is not in env")
    for name in spec.secrets:
        check_secret_name(name)
        if name in spec.env:
            raise InputError(f"{name} is both a secret and a variable in env: keep one")
    if spec.mounts:
        _check_mounts(spec)
    _check_resources(spec.resources)
    if spec.resources.volumes or spec.env_templates:
        check_volumes(spec)
    if size > MAX_ARGUMENT_BYTES:
        _check_argument_sizes(spec)
    if _CONTROL.search(spec.name):
        raise InputError(f"the name {quoted(spec.name)} has a control character: remove it")
    if spec.timeout_s == 0:
        raise InputError("a timeout of 0 would stop each task as it starts: leave it out for no timeout")
    if spec.queue_timeout_s == 0:
        raise InputError(
            "a queue_timeout of 0 would fail each task at once: leave it out to wait without end"
        )
    if spec.idle_timeout_s == 0:
        raise InputError("an idle_timeout of 0 would stop each task as it starts: write none for no limit")
    if spec.notify:
        parse_webhook(spec.notify)
    if spec.takes_input:
        _check_input(spec)
    if spec.type != "batch":
        _check_type(spec)
    if spec.nodes > 1:
        _check_across_nodes(spec)
    if spec.inputs or spec.outputs:
        check_files(spec)
    if spec.checkpoint:
        check_checkpoint(spec)
    check_publish(spec)
    if spec.verify:
        _check_verify(spec.verify)
        if spec.requeue_on:
            raise InputError("verify compares exit codes, so none can mean another run: leave requeue_on out")
    if spec.pools:
        _check_pools(spec.pools, spec.count)
    for name in spec.after + spec.after_any:
        _check_name("job in after", name)
    if spec.preemptible and (spec.verify or spec.on_every_node):
        kind = "a job with verify" if spec.verify else f"a job of type {spec.type}"
        raise InputError(f"the tasks of {kind} cannot change nodes, so it cannot be preemptible")
    if spec.cron:
        _check_cron(spec)
    if spec.select:
        parse_selectors(spec.select)
    if spec.min_version:
        parse_version(spec.min_version)
    if spec.workdir:
        _check_folder("workdir", spec.workdir)
    if spec.origin:
        _check_folder("the caller's folder", spec.origin.folder or "/")
        _refuse_nul("the caller's PATH", spec.origin.path)


@lru_cache(maxsize=256)
def parse_version(text: str) -> "Version":
    """A semantic version. A leading v and a missing minor or patch number are accepted."""
    from semver import Version

    try:
        return Version.parse(text.strip().lstrip("vV"), optional_minor_and_patch=True)
    except ValueError:
        raise InputError(f"{quoted(text)} is not a version: write one such as 0.1.0 or 1.2.0-rc.1") from None


def _stored_size(spec: JobSpec) -> int:
    """A struct built in Python is not validated, so only the round trip shows that it can be stored."""
    try:
        stored = encode(spec)
        size = len(encode(spec.without_values())) if spec.matrix else len(stored)
        if size > MAX_SPEC_BYTES:
            raise InputError(
                f"the job takes {size:,} bytes, above the limit of {format_size(MAX_SPEC_BYTES)}:"
                " move long scripts and data into files"
            )
        if len(stored) - size > MAX_SWEEP_BYTES:
            raise InputError(
                f"the sweep's values take {len(stored) - size:,} bytes, above the limit of"
                f" {format_size(MAX_SWEEP_BYTES)}: split the sweep, or move what they share into the command"
            )
        _decode(stored)
    except UnicodeEncodeError as error:
        # Not the text itself, which may be the value of a secret variable.
        raise InputError(
            f"the job has text that is not valid UTF-8 (at {error.object[error.start]!r}):"
            " check its command, env, values and paths"
        ) from None
    except (msgspec.MsgspecError, OverflowError, TypeError, RecursionError) as error:
        raise InputError(f"the job has a value that cannot be stored: {error}") from None
    return size


def _refuse_nul(what: str, text: str) -> None:
    if "\0" in text:
        raise InputError(f"{what} has a NUL character, which no program can be given: remove it")


def _check_command(spec: JobSpec) -> None:
    has_program = bool(spec.command and spec.command[0].strip())
    if not has_program and (spec.shell or (spec.engine == "process" and not spec.image and not spec.module)):
        raise InputError("the job has no command: give the program to run, and its arguments")
    if spec.shell and len(spec.command) > 1:
        raise InputError("a shell command is one piece of text, not a list")
    _refuse_nul("the command", "".join(spec.command))


def _check_engine(spec: JobSpec) -> None:
    if spec.engine not in ENGINES:
        raise InputError(f"there is no engine {quoted(spec.engine)}: use process, container or wasm")
    if spec.image and spec.module:
        raise InputError("the job has both an image and a module: keep one")
    for key, engine in (("image", "container"), ("module", "wasm"), ("entrypoint", "container")):
        if getattr(spec, key) and spec.engine != engine:
            raise InputError(f"{key} is for the {engine} engine, but the job's engine is {spec.engine}")
    if spec.engine == "container":
        _check_container(spec)
    else:
        _check_module(spec)


def _check_container(spec: JobSpec) -> None:
    if not spec.image:
        raise InputError("the container engine needs an image: give one, such as python:3.12")
    if not re.fullmatch(_IMAGE, spec.image):
        raise InputError(
            f"{quoted(spec.image)} cannot name an image: write it as python:3.12 or host/name:tag"
        )
    _refuse_nul("the entrypoint", "".join(spec.entrypoint))
    if spec.entrypoint and not spec.entrypoint[0].strip():
        raise InputError("the entrypoint is empty: name a program, or leave it out for the image's own")
    if spec.entrypoint and spec.shell:
        raise InputError(
            "a shell command runs through sh -c, not the entrypoint: write the command as a list"
        )


def _check_module(spec: JobSpec) -> None:
    if not spec.module:
        raise InputError("the wasm engine needs a module: give a .wasm file or its address")
    check_path("the module", spec.module, spec.engine)
    module = parts_of(spec.module)
    if not any(module[: len(target)] == target for target in (parts_of(item.target) for item in spec.inputs)):
        raise InputError(
            f"the module {quoted(spec.module)} is not a file here, and no input brings it: check the path"
        )
    if spec.shell:
        raise InputError("a module has no shell: write its arguments as a list, without --shell")
    if spec.workdir:
        raise InputError("a module sees only its own folder: leave workdir out")
    if spec.resources.gpu_count:
        raise InputError("a module cannot use a GPU: leave gpu out")


def _check_requirements(requirements: Requirements, engine: str) -> None:
    if engine != "process":
        fix = "install them in the image, or leave that out" if engine == "container" else "leave them out"
        raise InputError(
            f"requirements are built for the node's Python, which a {engine} task cannot use: {fix}"
        )
    for path in requirements.import_paths:
        _check_folder("the editable project", path)


def _check_mounts(spec: JobSpec) -> None:
    if spec.engine != "container":
        fix = "a process sees the node's folders as they are" if spec.engine == "process" else "use an input"
        raise InputError(f"a mount is for a container, and the job has no image: {fix}")
    taken = {
        parts_of(path): "an input or output"
        for path in (*spec.outputs, *(i.target for i in spec.inputs))
        if path.startswith("/")
    }
    for mount in spec.mounts:
        _check_folder("the mount", mount.source)
        if not mount.target.startswith("/"):
            raise InputError(f"the mount's target {quoted(mount.target)} is relative: give a full path")
        check_path("the mount's target", mount.target, spec.engine)
        if ".." in parts_of(mount.source) or ":" in mount.source + mount.target:
            raise InputError(f"the mount {quoted(mount.source)} has a .. or a colon: give a path without one")
        if other := taken.get(parts_of(mount.target)):
            raise InputError(f"the mount's target {quoted(mount.target)} is also {other}: move one of them")
        taken[parts_of(mount.target)] = "another mount's"


def _check_type(spec: JobSpec) -> None:
    kind = f"{'an' if spec.type == 'ops' else 'a'} {spec.type} job"
    if spec.verify:
        raise InputError(f"verify compares the results of a batch job, so {kind} cannot have it")
    if spec.matrix:
        raise InputError(f"only a batch job can be a sweep, so {kind} cannot have a matrix or each_line")
    if spec.type == "service" and spec.max_running:
        raise InputError("a service keeps count tasks running, so it cannot have max_running: lower count")
    if spec.on_every_node:
        given = {"count": spec.count != 1, "max_running": spec.max_running, "pools": spec.pools is not None}
        for key, is_given in given.items():
            if is_given:
                raise on_every_node_error(spec.type, key)


def _check_across_nodes(spec: JobSpec) -> None:
    if spec.on_every_node:
        raise on_every_node_error(spec.type, "nodes")
    if spec.verify:
        raise InputError("verify compares runs on single nodes, so a task across nodes cannot have it")
    if (spec.outputs or spec.checkpoint) and starts_in_place(spec):
        raise ranks_error(spec)
    if spec.engine == "wasm":
        raise InputError("a module has no network, so it cannot run across nodes: use count for several")
    if any(share != PoolShare() for share in (spec.pools or {}).values()):
        raise InputError(
            "a task across nodes goes whole to any pool that has room for it:"
            " name the pools with no weight, min or max"
        )


def on_every_node_error(job_type: str, key: str) -> InputError:
    return InputError(
        f"a job of type {job_type} has one task on each matching node, so it cannot have {key}:"
        " leave that out, and choose the nodes with select"
    )


def _check_input(spec: JobSpec) -> None:
    given = {
        "several tasks": spec.count > 1,
        f"the type {spec.type}": spec.type != "batch",
        "verify": spec.verify,
        "cron": spec.cron,
        "retries": spec.retries,
        "requeue_on": spec.requeue_on,
        "preemptible": spec.preemptible,
    }
    for what, is_given in given.items():
        if is_given:
            raise InputError(
                f"a job with {'a terminal' if spec.tty else 'an input'} is one task that runs once, so it"
                f" cannot have {what}: leave that out, or pass the data as a file with --upload"
            )


def _check_cron(spec: JobSpec) -> None:
    from bidwire_shared.model.cron import next_firing

    if spec.keeps_running:
        raise InputError(f"a {spec.type} never ends, so cron cannot start it again and again: use at")
    if next_firing(spec.cron, spec.start_at or 0) > MAX_SECONDS:
        raise InputError(f"the cron line {quoted(spec.cron)} names a day that never comes: change it")


def _check_verify(verify: Verify) -> None:
    if verify.agree > verify.replicas:
        raise InputError(
            f"verify wants {verify.agree} of {verify.replicas} replicas to agree:"
            f" write the smaller number first, as in {verify.replicas}/{verify.agree}"
        )


def _check_pools(pools: dict[str, PoolShare], count: int) -> None:
    for name, share in pools.items():
        _check_name("pool", name)
        if share.max is not None and share.min > share.max:
            raise InputError(
                f"the pool {quoted(name)} has a min of {share.min:,}, above its max of {share.max:,}"
            )
    if (least := sum(share.min for share in pools.values())) > count:
        raise InputError(f"the pools' minimums add up to {least:,}, above the job's count of {count:,}")
    unweighted = [name for name, share in pools.items() if share.weight is None]
    if 0 < len(unweighted) < len(pools):
        raise InputError(
            f"the pool {quoted(unweighted[0])} has no weight: give each one, or none to split by capacity"
        )
    if all(share.weight == 0 or share.max == 0 for share in pools.values()) and least < count:
        raise InputError("every pool has a weight or a max of 0, so the tasks have nowhere to go: raise one")


def _check_name(kind: str, name: str) -> None:
    if not name.strip() or _CONTROL.search(name):
        raise InputError(f"{quoted(name)} cannot name a {kind}: it is empty, or has a control character")


def check_env(env: dict[str, str]) -> None:
    for name, value in env.items():
        if not _ENV_NAME.fullmatch(name):
            # What follows an = is a value that was typed in the wrong place, and may be a secret.
            shown = re.sub(r"=.+", "=…", name, flags=re.DOTALL)
            raise InputError(
                f"{quoted(shown)} cannot name an environment variable:"
                " use letters, digits and _, with no digit first"
            )
        _refuse_nul(f"the variable {name}", value)


def check_secret_name(name: str) -> None:
    check_env({name: ""})
    if name in NODE_VARIABLES:
        raise InputError(f"the node sets {name} itself: give the secret another name")


def _check_resources(need: Resources) -> None:
    check_gpu_milli(need.gpu_milli)
    if need.gpu_models and not need.gpu_count:
        raise InputError("the job names a GPU model but asks for no GPU: add gpu (--gpu 1) or gpu_memory")
    for model in need.gpu_models:
        if _CONTROL.search(model) or not any(letter.isalnum() for letter in model):
            raise InputError(f"{quoted(model)} is not a GPU model: name one such as A100 or T4")


def _check_argument_sizes(spec: JobSpec) -> None:
    texts = [("an argument of the command", word) for word in spec.entrypoint + spec.command]
    texts += [(f"the variable {quoted(name)}", f"{name}={value}") for name, value in spec.env.items()]
    for what, text in texts:
        if len(text.encode()) > MAX_ARGUMENT_BYTES:
            raise InputError(
                f"{what} is above the limit of {format_size(MAX_ARGUMENT_BYTES + 1)}: move it into a file"
            )


def _check_folder(what: str, folder: str) -> None:
    _refuse_nul(what, folder)
    if not folder.startswith("/"):
        raise InputError(f"{what} {quoted(folder)} is relative: give the full path that it has on the nodes")
