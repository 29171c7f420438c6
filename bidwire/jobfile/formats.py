"""Reads a job file, in YAML, JSON or TOML, into plain lists, maps and text."""

import json
import os
import re
from collections.abc import Callable

from bidwire.jobfile.limits import MAX_DEPTH
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import parse_toml, syntax_error, too_deep
from bidwire_shared.model.units import quoted


def parse_document(path: str, text: str) -> object:
    """The file's content. Its name gives the format; without a known ending, its first line does."""
    if not text.strip():
        return None
    parse = PARSERS.get(os.path.splitext(path)[1].lower()) or _parser_for(text)
    document = parse(text)
    _check_depth(document)
    return document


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
        advice = "JSON has double quotes only, no comments, and no comma before } or ]"
        raise syntax_error(text, error.lineno, error.colno, f"not valid JSON ({error.msg})", advice) from None
    except RecursionError:
        raise too_deep(MAX_DEPTH) from None


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries: dict[str, object] = {}
    for key, value in pairs:
        if key in entries:
            raise InputError(f"duplicate key {quoted(key)}: remove one of the two")
        entries[key] = value
    return entries


def _parse_toml(text: str) -> object:
    return parse_toml(text, MAX_DEPTH)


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
        raise too_deep(MAX_DEPTH)


PARSERS = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json, ".toml": _parse_toml}
