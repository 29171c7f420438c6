"""What makes a job's checkpoint acceptable."""

from bidwire_shared.errors import InputError
from bidwire_shared.model.file_check import check_path, parts_of
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import quoted

LEAST_INTERVAL_S = 0.1


def check_checkpoint(spec: JobSpec) -> None:
    check_checkpoint_path(spec)
    if spec.checkpoint_every_s < LEAST_INTERVAL_S:
        raise InputError(f"checkpoint_every is below the least of {LEAST_INTERVAL_S}s: give one such as 10m")
    if spec.verify:
        raise InputError(
            "verify runs each task from its start on several nodes, so it cannot have a checkpoint: keep one"
        )
    if starts_in_place(spec) and would_be_shared(spec):
        raise shared_error(spec)


def starts_in_place(spec: JobSpec) -> bool:
    return spec.engine == "process" and bool(spec.workdir or (spec.origin and spec.origin.folder))


def ranks_error(spec: JobSpec) -> InputError:
    """Each node would take the others' half-written files for its own."""
    flag = "--checkpoint" if spec.checkpoint else "--output"
    place = " in place of --workdir" if spec.workdir else ""
    return InputError(
        f"across nodes, {flag} needs a folder of its own on each node: bring your files with --upload ."
        f"{place}, or leave {flag} out and write to a shared folder"
    )


def would_be_shared(spec: JobSpec) -> bool:
    """Whether two of the job's tasks would have one checkpoint, if they started in one folder."""
    if spec.matrix:
        varied = (name for name, values in spec.matrix.items() if len(values) > 1)
        named = "".join(spec.checkpoint.split())
        return "{{index}}" not in named and any(f"{{{{{name}}}}}" not in named for name in varied)
    return spec.count > 1 or spec.type != "batch"


def shared_error(spec: JobSpec) -> InputError:
    apart = "--upload . in place of --workdir" if spec.workdir else "--upload ."
    index = "put {{index}} in its name, or " if spec.type == "batch" else ""
    return InputError(
        f"the job's tasks would start in one folder, and so share the checkpoint {quoted(spec.checkpoint)}:"
        f" {index}give each task its own folder with {apart}"
    )


def check_checkpoint_path(spec: JobSpec) -> None:
    """Applies to a sweep's template, and again to each task once its values are in."""
    path, own = spec.checkpoint, parts_of(spec.checkpoint)
    if not own and not path.startswith("/"):
        raise InputError(
            f"the checkpoint {quoted(path)} is the task's whole folder, which never stands still:"
            " name a folder in it, such as ckpt"
        )
    check_path("the checkpoint", path, spec.engine)
    if path.startswith("~"):
        raise InputError(f"the checkpoint {quoted(path)} starts with ~: give a path inside the task's folder")
    inside = [("the module", spec.module), *(("the mount", mount.target) for mount in spec.mounts)]
    # An input at the checkpoint itself is what the first attempt starts from.
    inside += [("the input", item.target) for item in spec.inputs if parts_of(item.target) != own]
    for what, other in inside:
        if parts_of(other)[: len(own)] == own:
            raise InputError(
                f"{what} {quoted(other)} lies in the checkpoint {quoted(path)}, which a restore replaces"
                " whole: move one of them"
            )
    for mount in spec.mounts if path.startswith("/") else ():
        if own[: len(above := parts_of(mount.target))] == above:
            raise InputError(
                f"the checkpoint {quoted(path)} lies in the mount {quoted(mount.target)}, which is not the"
                " task's own folder: move one of them"
            )
