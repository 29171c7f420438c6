"""The formats of squeue and sinfo: `-o '%.18i %j'`, and `-O JobID:18,Name`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from bidwire.slurm.runtime.refusal import Refusal
from bidwire_shared.text import printable

Item = TypeVar("Item")
_LONG_WIDTH = 20


class Column(NamedTuple, Generic[Item]):
    """`letter` is its name after a %, and `names` are those in --Format."""

    letter: str
    names: str
    title: str
    value: Callable[[Item], object]


class Cell(NamedTuple, Generic[Item]):
    column: Column[Item]
    width: int
    to_right: bool


Format = list[Cell[Item] | str]


def short_format(text: str, columns: Sequence[Column[Item]]) -> Format[Item]:
    by_letter = {column.letter: column for column in columns if column.letter}
    found: Format[Item] = []
    for percent, dot, width, letter, plain in re.findall(
        r"(%)(\.?)([0-9]{0,4})(.?)|([^%]+)", text, re.DOTALL
    ):
        if percent and letter not in by_letter:
            raise Refusal(f"%{letter} is not supported: choose from %{' %'.join(sorted(by_letter))}")
        found.append(Cell(by_letter[letter], int(width or 0), bool(dot)) if percent else plain)
    return found


def long_format(text: str, columns: Sequence[Column[Item]]) -> Format[Item]:
    by_name: Mapping[str, Column[Item]] = {
        name.lower(): each for each in columns for name in each.names.split()
    }
    found: Format[Item] = []
    for item in filter(None, text.split(",")):
        name, colon, rest = item.partition(":")
        if name.lower() not in by_name:
            raise Refusal(f"the field {name} is not supported: choose from {', '.join(sorted(by_name))}")
        dot, width, ending = re.findall(r"(\.?)([0-9]{0,4})(.*)", rest, re.DOTALL)[0]
        found += Cell(by_name[name.lower()], int(width or 0) if colon else _LONG_WIDTH, bool(dot)), ending
    return found


def lines(form: Format[Item], items: Iterable[Item], with_header: bool) -> Iterator[str]:
    def line(text_of: Callable[[Column[Item]], object]) -> str:
        return "".join(
            part if isinstance(part, str) else _fitted(part, text_of(part.column)) for part in form
        )

    if with_header:
        yield line(lambda column: column.title)
    for item in items:
        yield line(lambda column, item=item: column.value(item))  # type: ignore[misc]


def _fitted(cell: Cell[Item], value: object) -> str:
    text = printable(str(value))
    # Formats are written for shorter ids than these, and a part of one would name another job.
    if cell.width and "JOB" not in cell.column.title:
        text = text[: cell.width]
    return text.rjust(cell.width) if cell.to_right else text.ljust(cell.width)
