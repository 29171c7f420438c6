"""Reads a CSV file as people and spreadsheets save it, into rows that know where they came from."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path

from bidwire.simulator.trace import read_text
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted

_SEPARATORS = ",;\t|"
_TITLE_LINES = 20
_NUMBER = re.compile(r"\+?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?")
# 12.000 is twelve to some and twelve thousand to others.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_DECIMAL_COMMA = re.compile(r"[0-9]+,[0-9]{1,2}")
# Unseen in a name or a model, one would keep it from matching.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_TOTALS = frozenset({"total", "totals", "grand total", "subtotal", "sum"})
_NOTHING = frozenset({"", "nan", "na", "n/a", "null", "none", "-"})


class Row:
    def __init__(self, path: Path, line: int, columns: dict[str, int], cells: list[str]) -> None:
        self.line = line
        self._path, self._columns, self._cells = path, columns, cells

    def error(self, column: str, problem: str) -> InputError:
        place = f"{self._columns[column] + 1} ({column})" if column in self._columns else column
        return InputError(f"{self._path}, line {self.line}, column {place}: {problem}")

    def text(self, column: str) -> str:
        place = self._columns.get(column, len(self._cells))
        text = self._cells[place].strip() if place < len(self._cells) else ""
        if _CONTROL.search(text):
            raise self.error(column, f"{quoted(text)} has a control character: remove it")
        return text

    def given(self, column: str) -> bool:
        return self.text(column).lower() not in _NOTHING

    def name(self, column: str) -> str:
        if not (name := self.text(column)):
            raise self.error(column, "the name is empty: give one")
        if name.lower().rstrip(":") in _TOTALS:
            raise self.error(column, f"{quoted(name)} looks like a row of totals: remove it, or rename it")
        return name

    def number(self, column: str, most: int) -> Decimal:
        return self._number(column, self.text(column), most)

    def _number(self, column: str, text: str, most: int) -> Decimal:
        if not _NUMBER.fullmatch(text):
            found = f"{quoted(text)} is not a plain number" if text else "the value is missing"
            raise self.error(column, f"{found}: write 0 or more, with no unit and no thousands separator")
        if (number := Decimal(text)) > most:
            raise self.error(column, f"{text} is above the limit of {most:,}")
        return number

    def amount(self, column: str, most: int) -> Decimal:
        """A number that may have decimals, but not so that they could be taken for thousands."""
        if _GROUPED.fullmatch(text := self.text(column)):
            raise self.error(
                column, f"write {text} as {text.replace('.', '')}, or as {text}0 if it has decimals"
            )
        return self._number(column, text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text, most)

    def count(self, column: str, most: int) -> int:
        number = self.number(column, most)
        if number != int(number) or _GROUPED.fullmatch(self.text(column)):
            raise self.error(column, f"write {self.text(column)} as a whole number, with no separator")
        return int(number)


def read_rows(path: Path, required: Collection[str], most: int) -> Iterator[Row]:
    """The rows below the first line that names the `required` columns."""
    text = read_text(path)
    skipped, separator, names = _header(path, text, required)
    columns = {name: place for place, name in enumerate(names) if name}
    if twice := [name for name, place in columns.items() if names.index(name) != place]:
        raise InputError(f"{path}, line {skipped}: the column {twice[0]} is there twice. Remove one")
    lines = itertools.islice(io.StringIO(text, newline=None), skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line, rows = skipped + 1, 0
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{path}, line {line}, column {len(names) + 1}: the row has more cells than the header."
                    f" Put quotes around a value that contains {separator!r}"
                )
            # Files that were joined together repeat their header, and pasted ones end in a Markdown fence.
            if "".join(cells).strip().strip("`") and _names(cells) != names:
                if (rows := rows + 1) > most:
                    raise InputError(f"{path} has more rows than the limit of {most:,}")
                yield Row(path, line, columns, cells)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check the quotes") from None


def _names(cells: list[str]) -> list[str]:
    return [
        re.sub(r"[\s_-]+", "_", cell.strip().lstrip("\ufeff").lower()) if len(cell) < 99 else ""
        for cell in cells
    ]


def _header(path: Path, text: str, required: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line, its separator and its column names."""
    lines = itertools.islice(io.StringIO(text, newline=None), _TITLE_LINES)
    readings = [
        (
            number,
            separator,
            _names(next(csv.reader([line[:50_000]], delimiter=separator, skipinitialspace=True))),
        )
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
    ]
    best = max(readings, key=lambda reading: len(set(required) & set(reading[2])), default=(1, ",", []))
    if missing := [name for name in required if name not in best[2]]:
        raise InputError(
            f"{path}, line {best[0]}: the header has no column {', '.join(missing)}."
            f" It needs {', '.join(required)}; a Kubernetes manifest must be named .yaml, .yml or .json"
        )
    return best
