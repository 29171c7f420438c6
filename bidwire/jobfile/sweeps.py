"""Reads the values of a sweep: a matrix, or the lines of a list."""

import os
import re
from collections.abc import Iterable, Mapping

from bidwire.jobfile.values import absolute, inside, is_unset, kind_of, name, text, texts
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import STDIN, read_text
from bidwire_shared.model.job import MAX_SWEEP_BYTES, MAX_TASKS
from bidwire_shared.model.units import quoted

MAX_NAMES = 64

Matrix = dict[str, tuple[str, ...]]


def matrix(value: object) -> Matrix:
    """A map from names to lists, or the flag's form: texts such as lr=0.1,0.01."""
    if isinstance(value, Mapping):
        pairs = [(name(key), values) for key, values in value.items()]
    elif isinstance(value, str | list | tuple) and not any(isinstance(item, Mapping) for item in value):
        pairs = list(map(_from_flag, texts(value)))
    else:
        raise InputError(
            f"expected a map from names to lists, such as lr: [0.1, 0.01], but found {kind_of(value)}"
        )
    if len(pairs) > MAX_NAMES:
        raise InputError(f"{len(pairs):,} names are above the limit of {MAX_NAMES}")
    found: Matrix = {}
    for key, values in pairs:
        if key in found:
            raise InputError(f"{quoted(key)} is given twice: list all of its values once, as in lr=0.1,0.01")
        with inside(key):
            found[key] = _values(values)
    return found


def write_matrix(matrix: Matrix) -> dict[str, list[str]]:
    return {key: list(values) for key, values in matrix.items()}


def each_line(value: object, folder: str) -> Matrix:
    """Lines stay as they are, spaces and all. Blank ones are skipped."""
    if isinstance(value, list | tuple):
        raise InputError("expected a file's path, but found a list: give a list as the matrix's item")
    path = text(value)
    if not path:
        raise InputError("the path is empty: give a file with one item a line, or - for standard input")
    with inside("standard input" if path == STDIN else os.path.join(folder, path)):
        content = read_text(path if path == STDIN else absolute(path, folder), "list", MAX_SWEEP_BYTES)
        if "\0" in content:
            raise InputError("the list has NUL characters: save it as UTF-8 text, with one item a line")
        # One more than the limit at most, so that a list of very many short lines is never split whole.
        lines = re.sub(r"\n\s*\n", "\n", content).split("\n", MAX_TASKS + 2)
        items = tuple(filter(str.strip, lines))
        if len(items) > MAX_TASKS:
            raise InputError(f"the list has more lines than the limit of {MAX_TASKS:,}: split it")
        if not items:
            raise InputError("the list is empty, so there would be no task")
    return {"item": items}


def _from_flag(typed: str) -> tuple[str, object]:
    key, _, values = typed.partition("=")
    if not values:
        raise InputError(f"{quoted(typed)} has no values: write NAME=A,B, as in lr=0.1,0.01")
    return name(key), [value.strip(" ").replace("\\,", ",") for value in re.split(r"(?<!\\),", values)]


def _values(values: object) -> tuple[str, ...]:
    if is_unset(values):
        return ()
    if isinstance(values, str) and "," in values:
        raise InputError(f"{quoted(values)} could be one value or several: write a list, as in [0.1, 0.01]")
    if isinstance(values, set | frozenset):
        raise InputError("a set has no order to number the tasks by: give a list")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return (text(values),)
    found = tuple(text(value) for value, _ in zip(values, range(MAX_TASKS + 1), strict=False))
    if len(found) > MAX_TASKS:
        raise InputError(f"there are more values than the limit of {MAX_TASKS:,}")
    return found
