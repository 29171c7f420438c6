"""What is allowed in a job, but is more often a slip than meant."""

import os
import re
from collections.abc import Iterator

from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import quoted

_OPERATORS = frozenset({"|", "||", "&&", ">", ">>", "2>", "2>&1", "&>", "<"})
_VARIABLE = re.compile(r"\$\{?([A-Z][A-Z0-9_]+)")
_RANGE = re.compile(r"[0-9]+(?:-|\.\.|:)[0-9]+(?::[0-9]+)?|\{[0-9]+\.\.[0-9]+\}|range\(.*")


def warnings_for(spec: JobSpec, is_literal: bool = False) -> Iterator[str]:
    yield from _of_command(spec)
    yield from _of_paths(spec)
    yield from _of_sweep(spec) if spec.matrix else () if is_literal else _of_placeholders(spec)
    for name, value in spec.env.items():
        if other := re.match(r"[^,=\s]*,([A-Z][A-Z0-9_]*)=", value):
            yield f"env: all that follows {name}= is its value: give {other[1]} an --env of its own"
    if spec.retries and spec.keeps_running:
        yield f"retries changes nothing, since a {spec.type}'s tasks restart without end"
    if spec.publish != "cluster" and not (spec.outputs or spec.checkpoint):
        yield "there is nothing to publish: name the files with --output"
    if spec.placement != "auto" and spec.on_every_node:
        yield "placement changes nothing, since the job has a task on every matching node"


def _of_command(spec: JobSpec) -> Iterator[str]:
    if any("\xa0" in word for word in spec.command):
        yield "the command has a no-break space, which does not separate words"
    if spec.shell:
        return
    program = spec.command[0] if spec.engine == "process" else "".join(spec.entrypoint[:1])
    if " " in program and "{{" not in program and not os.path.exists(program):
        yield f"all of {quoted(program)} is the program's name: give each word apart, or use --shell"
    for word in spec.command:
        variable = _VARIABLE.search(word) if len(word.split()) == 1 else None
        is_known = variable and (
            variable[0] == word.rstrip("}") or variable[1].startswith("BIDWIRE_") or variable[1] in spec.env
        )
        if word in _OPERATORS or word.startswith("~/") or is_known:
            if _reaches_shell(spec):
                return
            yield (
                f"{quoted(word)} goes to the program as it is, since no shell reads a command that is a list:"
                " use --shell, or write the command as one string"
            )
            return


def _reaches_shell(spec: JobSpec) -> bool:
    from bidwire_shared.model.shell_script import gives_to_shell

    return gives_to_shell(spec.entrypoint + spec.command)


def _of_paths(spec: JobSpec) -> Iterator[str]:
    paths = [
        ("workdir", spec.workdir),
        ("publish", spec.publish),
        ("the checkpoint", spec.checkpoint),
        *(("the output", path) for path in spec.outputs),
    ]
    paths += [("the mount", path) for mount in spec.mounts for path in (mount.source, mount.target)]
    paths += [("the input", path) for item in spec.inputs for path in (item.source, item.target)]
    for what, path in paths:
        if not path.startswith(("http", "upload:")) and (variable := _VARIABLE.search(path)):
            fix = "write {{index}}" if variable[1] == "BIDWIRE_TASK_INDEX" else "write its value"
            yield f"{what} {quoted(path)} is taken as typed, with no ${variable[1]} filled in: {fix}"
    for path in spec.outputs:
        if "," in path:
            yield f"all of {quoted(path)} is one output's name: give each output apart"
    one_folder = spec.workdir or (spec.origin and spec.origin.folder)
    same = [path for path in spec.outputs if "{{" not in path]
    if same and one_folder and spec.count > 1 and spec.engine == "process":
        apart = "--upload . in place of --workdir" if spec.workdir else "--upload ."
        # Only the node can tell whether it has the caller's folder. Elsewhere each task gets a fresh one.
        where = "" if spec.workdir else "on this machine, and on nodes that share this folder, "
        yield (
            f"{where}tasks with one folder and the output {quoted(same[0])} run one at a time:"
            f" put {{{{index}}}} in its name, or give each its own folder with {apart}"
        )
    # Nobody means to start among hidden files, such as those that a Slurm script's job has.
    code = [item for item in spec.inputs if item.storage == "upload" and not re.match(r"\.\w", item.target)]
    if spec.workdir and spec.engine == "process" and code:
        yield (
            "the task starts in workdir, a folder of the node, and finds the upload in $BIDWIRE_INPUTS:"
            " to start in a folder of the upload, leave workdir out and cd to it"
        )


def _of_placeholders(spec: JobSpec) -> Iterator[str]:
    if not any(
        "{{" in text
        for text in (*spec.entrypoint, *spec.command, *spec.env.values(), *spec.outputs, spec.checkpoint)
    ):
        return
    from bidwire_shared.model.sweep import placeholders
    from bidwire_shared.model.sweep_check import GO_WORDS

    if name := next((name for name in placeholders(spec) if name not in GO_WORDS), None):
        yield f"{{{{{name}}}}} stays as typed, as the job is no sweep: give --matrix, --each-line or --count"


def _of_sweep(spec: JobSpec) -> Iterator[str]:
    from bidwire_shared.model.sweep import placeholders

    used = set(placeholders(spec))
    for name, values in spec.matrix.items():
        place, first = f"{{{{{name}}}}}", values[0]
        if used.isdisjoint((name, "index")):
            yield f"{place} stands nowhere in the job, so no task gets its value"
        elif padded := next((value for value in values if value != value.strip()), ""):
            yield f"the value {quoted(padded)} of {place} starts or ends with a space, which is kept"
        elif len(values) == 1 and (
            _RANGE.fullmatch(first) or re.fullmatch(r"[-0-9.e]+([ ;]+[-0-9.e]+)+", first)
        ):
            yield f"{quoted(first)} is the one value of {place}: list each value, with commas between"
        elif first.startswith(("[", "(", "{")) and not first.endswith(("]", ")", "}")):
            yield f"the first value of {place} is {quoted(first)}: leave the brackets out"
        elif len(values) > 1 and not values[-1]:
            yield f"the last value of {place} is empty"
