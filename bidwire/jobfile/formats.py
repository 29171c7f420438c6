"""Reads a job file, in YAML, JSON or TOML, into plain lists, maps and text."""

import io
import json
import os
import re
import sys
from collections.abc import Callable

from bidwire.jobfile.limits import MAX_DEPTH, too_deep
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import format_size, quoted

STDIN = "-"

_PASTED = {"```": "a Markdown fence", "\xa0": "a no-break space", "\u201c": "a curly quote"}
_TOML_KEY_PART = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)"""


def parse_document(path: str, text: str) -> object:
    """The file's content. Its name gives the format; without a known ending, its first line does."""
    if not text.strip():
        return None
    parse = PARSERS.get(os.path.splitext(path)[1].lower()) or _parser_for(text)
    try:
        document = parse(text)
    except InputError as error:
        raise InputError(f"{error}{_pasting_note(text)}") from None
    _check_depth(document)
    return document


def read_text(path: str, kind: str, most_bytes: int) -> str:
    """The text of a file or of standard input, with every kind of line end as \\n."""
    try:
        if path != STDIN:
            with open(path, "rb") as file:
                data = file.read(most_bytes + 1)
        else:
            data = sys.stdin.buffer.read(most_bytes + 1) if sys.stdin else b""
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {kind}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > most_bytes:
        raise InputError(f"larger than the limit of {format_size(most_bytes)} for a {kind}")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text: save the file as UTF-8") from None


def _pasting_note(text: str) -> str:
    """Parsers describe what copying from a web page leaves behind only by its effects."""
    for mark, what in _PASTED.items():
        if (position := text.find(mark)) >= 0:
            line = text.count("\n", 0, position) + 1
            return f" (line {line} has {what}, which may be the cause)"
    return ""


def _parser_for(text: str) -> Callable[[str], object]:
    if re.match(r'\s*+\{\s*+"', text):
        return _parse_json
    if re.match(r"(?:\s++|#.*+)*+(?:[\w.-]++[ \t]*+=|\[\w++\])", text):
        return _parse_toml
    return _parse_yaml


def _parse_yaml(text: str) -> object:
    from bidwire.jobfile.yaml_format import parse_yaml

    return parse_yaml(text)


def _parse_json(text: str) -> object:
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_int=str, parse_float=str, parse_constant=str)
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}):"
            " JSON has double quotes only, no comments, and no comma before } or ]"
        ) from None
    except RecursionError:
        raise too_deep() from None


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries: dict[str, object] = {}
    for key, value in pairs:
        if key in entries:
            raise InputError(f"duplicate key {quoted(key)}: remove one of the two")
        entries[key] = value
    return entries


def _parse_toml(text: str) -> object:
    import tomllib

    # tomllib takes quadratic time over a dotted key. Text in strings matches too, hence the wide margin.
    if any(run[1] for run in re.finditer(f"{_TOML_KEY_PART}{{1,100}}+({_TOML_KEY_PART})?", text)):
        raise too_deep()
    try:
        # The added line end makes tomllib give a line number for a fault in the last line too.
        return tomllib.loads(text + "\n", parse_float=str)
    except ValueError as error:
        raise InputError(_toml_problem(text, str(error))) from None
    except RecursionError:
        raise too_deep() from None


def _toml_problem(text: str, message: str) -> str:
    if overwritten := re.match(r"Cannot overwrite a value \(at line (\d+)", message):
        # tomllib names only the line on which the value ends.
        before = "\n".join(text.split("\n")[: int(overwritten[1])])
        if keys := re.findall(r"""^[ \t]*+([\w."'-]++)[ \t]*+=""", before, re.MULTILINE):
            return f"line {overwritten[1]}: duplicate key {quoted(keys[-1])}: remove one of the two"
    if message.startswith(("Cannot", "Duplicate")):
        return f"duplicate key: {message[:200]}"
    return f'not valid TOML: {message[:200]}: text, sizes and durations need quotes, as in memory = "8GiB"'


def _check_depth(document: object) -> None:
    level = [document]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for value in level
            if isinstance(value, dict | list)
            for item in (value.values() if isinstance(value, dict) else value)
        ]
    if any(isinstance(value, dict | list) for value in level):
        raise too_deep()


PARSERS = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json, ".toml": _parse_toml}
