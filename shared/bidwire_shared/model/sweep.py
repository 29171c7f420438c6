"""Puts a task's values in place of a sweep's placeholders, once and as text."""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from bidwire_shared.errors import InputError
from bidwire_shared.model.checkpoint_check import check_checkpoint_path
from bidwire_shared.model.file_check import check_files
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.model.shell_script import (
    ARITHMETIC,
    PLACEHOLDER,
    edits_of,
    is_shell,
    rereading_risk,
    script_positions,
)
from bidwire_shared.model.source_code import SOURCE_CODE, code_positions
from bidwire_shared.model.task_env import as_template
from bidwire_shared.model.units import quoted

_NUMBER = re.compile(r"-?[0-9]+")
_PLAIN = re.compile(r"[\w.+/:@%,=-]+")
# With no quote, bracket or backslash, a value can neither leave a string nor call anything.
_PLAIN_WORDS = re.compile(r"[\w .+/:@%,=-]*")


def fill(spec: JobSpec, index: int, values: Sequence[str]) -> JobSpec:
    """The job as one task runs it. `values` follow the order of the names in `matrix`.

    Raises InputError if a value is unsafe in its place.
    """
    if not spec.matrix:
        return spec
    if len(values) != len(spec.matrix):
        raise InputError(f"the task has {len(values)} values for the {len(spec.matrix)} names of its sweep")
    named = dict(zip(spec.matrix, values, strict=True), index=str(index))
    for name, risk in risks(spec):
        check_values(name, risk, (named[name],))
    scripts, escaped = _scripts(spec), {name: as_template(value) for name, value in named.items()}
    words = [
        _fill_script(word, named) if position in scripts else fill_text(word, named)
        for position, word in enumerate(spec.entrypoint + spec.command)
    ]
    return replace(
        fill_files(spec, named),
        entrypoint=tuple(words[: len(spec.entrypoint)]),
        command=tuple(words[len(spec.entrypoint) :]),
        env={
            name: fill_text(value, escaped if name in spec.env_templates else named)
            for name, value in spec.env.items()
        },
    )


def fill_files(spec: JobSpec, named: Mapping[str, str]) -> JobSpec:
    filled = replace(
        spec,
        inputs=tuple(_fill_input(item, named) for item in spec.inputs),
        outputs=tuple(fill_text(output, named) for output in spec.outputs),
        checkpoint=fill_text(spec.checkpoint, named),
    )
    check_files(filled)
    if spec.checkpoint:
        check_checkpoint_path(filled)
    return filled


def fill_text(template: str, named: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: named.get(match[1], match[0]), template)


def path_templates(spec: JobSpec) -> Iterator[str]:
    """The addresses and paths in which placeholders are filled. An upload is the same for every task."""
    yield from (item.source for item in spec.inputs if item.storage != "upload")
    yield from (item.target for item in spec.inputs)
    yield from spec.outputs
    if spec.checkpoint:
        yield spec.checkpoint


def placeholders(spec: JobSpec) -> list[str]:
    """The name in each placeholder that stands where a sweep fills them."""
    texts = [*spec.entrypoint, *spec.command, *spec.env.values(), *path_templates(spec)]
    texts += (_inline_text(item) for item in spec.inputs)
    return [name for text in texts for name in PLACEHOLDER.findall(text)]


def risks(spec: JobSpec) -> list[tuple[str, str]]:
    """Each name that stands where its value would be read as code, with that place in words."""
    names = frozenset(spec.matrix) | {"index"}
    words, scripts = spec.entrypoint + spec.command, _scripts(spec)
    risk = "" if spec.shell else rereading_risk(words)
    if spec.image and words[:1] == ("-c",):
        risk = "after -c, for an entrypoint that may be a shell (give the job that entrypoint)"
    found = {(name, risk) for word in words for name in PLACEHOLDER.findall(word)}
    if not spec.shell:
        # As with `sh -c {{item}}`, a value that is the whole of the code is meant to be run.
        code = [
            (words[at], risk) for at, risk in code_positions(words) if not PLACEHOLDER.fullmatch(words[at])
        ]
    else:
        code = [] if scripts else [(words[-1], f"{SOURCE_CODE} the program on its #! line")]
    found.update((name, risk) for word, risk in code for name in PLACEHOLDER.findall(word))
    found.update((edit.name, edit.risk) for at in scripts for edit in edits_of(words[at], names))
    return sorted((name, risk) for name, risk in found if risk and name in spec.matrix)


def harmless_in(risk: str) -> re.Pattern[str]:
    return _NUMBER if risk == ARITHMETIC else _PLAIN_WORDS if risk.startswith(SOURCE_CODE) else _PLAIN


def check_values(name: str, risk: str, values: Sequence[str]) -> None:
    """Refuse a value that would not be taken as text in a place with this risk."""
    harmless = harmless_in(risk)
    for value in values:
        if not harmless.fullmatch(value):
            use = "read V from the environment" if risk.startswith(SOURCE_CODE) else 'write "$V"'
            variable = f"pass it in a variable (--env 'V={{{{{name}}}}}') and {use} there"
            fix = "give whole numbers only" if risk == ARITHMETIC else variable
            raise InputError(
                f"{{{{{name}}}}} stands {risk}, where its value {quoted(value)} would not stay text: {fix}"
            )


def _scripts(spec: JobSpec) -> set[int]:
    """The words of the entrypoint and command that a shell reads."""
    words = spec.entrypoint + spec.command
    if spec.shell:
        first_line = words[-1].partition("\n")[0]
        is_other = first_line.startswith("#!") and not any(map(is_shell, first_line[2:].split()))
        return set() if is_other else {len(spec.entrypoint)}
    # In `sh -c {{item}}` the value is the whole argument: that is how a list of commands is run.
    return {at for at in script_positions(words) if not PLACEHOLDER.fullmatch(words[at])}


def _fill_script(script: str, named: Mapping[str, str]) -> str:
    variables: dict[str, str] = {}
    pieces: list[str] = []
    position = 0
    for edit in edits_of(script, frozenset(named)):
        if edit.name and edit.form:
            text = edit.form % f"${{{variables.setdefault(edit.name, f'bidwire_value_{len(variables)}')}}}"
        else:
            text = named[edit.name] if edit.name else edit.form
        pieces += script[position : edit.start], text
        position = edit.end
    assignments = [
        "{}='{}'; ".format(variable, named[name].replace("'", r"'\''"))
        for name, variable in variables.items()
    ]
    filled = "".join([*pieces, script[position:]])
    start = filled.find("\n") + 1 if filled.startswith("#!") else 0
    return "".join([filled[:start], *assignments, filled[start:]])


def _inline_text(item: Input) -> str:
    try:
        return item.data.decode()
    except UnicodeDecodeError:
        return ""


def _fill_input(item: Input, named: Mapping[str, str]) -> Input:
    text = _inline_text(item)
    return replace(
        item,
        source=item.source if item.storage == "upload" else _fill_source(item.source, named),
        target=fill_text(item.target, named),
        data=fill_text(text, named).encode() if text else item.data,
    )


def _fill_source(source: str, named: Mapping[str, str]) -> str:
    scheme, separator, rest = source.partition("://")
    whole = PLACEHOLDER.fullmatch(rest)
    if whole and whole[1] in named:
        # A list of addresses. The job names their scheme too, so that nodes can be ranked for it.
        source = scheme + separator + named[whole[1]].removeprefix(scheme + separator)
    elif scheme in ("http", "https"):
        from urllib.parse import quote

        host, slash, path = rest.partition("/")
        path = fill_text(path, {name: quote(value) for name, value in named.items()})
        host = fill_text(host, {name: quote(value, safe=":") for name, value in named.items()})
        source = scheme + separator + host + slash + path
    else:
        source = fill_text(source, named)
    if whole and whole[1] in named and scheme == "file" and not source.startswith("file:///"):
        raise InputError(f"the input's source {quoted(source)} is relative: give the full path on the nodes")
    return source
