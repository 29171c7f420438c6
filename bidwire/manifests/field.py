"""Reads manifests in YAML or JSON into fields that know their line and column.

Values stay as typed and aliases are never expanded, so YAML's guesses at types do not apply.
"""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

import yaml

from bidwire.manifests.yaml_nodes import compose, is_null
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted

_MAX_DEPTH = 100
_MAX_MERGES = 32
# JSON is YAML, but for surrogate pairs and some raw characters. An escaped backslash starts neither.
_ONLY_IN_JSON = re.compile(
    r"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|[\x7f-\x9f\u2028\u2029\ufffe\uffff]"
)
_QUANTITY = re.compile(
    r"\+?((?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?)([a-zA-Z]*)"
)
_UNITS = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}


class File(NamedTuple):
    """`name` is for errors. With `any_case`, a key is found in any letter case. Values go through `fill`."""

    name: str
    any_case: bool = False
    fill: Callable[[str], str] = str


class FieldError(InputError):
    """`line` and `column` count from 0."""

    def __init__(self, file: File, line: int, column: int, name: str, problem: str) -> None:
        name = f" ({name})" if name else ""
        super().__init__(f"{file.name}, line {line + 1}, column {column + 1}{name}: {problem}")
        self.line = line


class Field:
    """A value in a manifest. One that is absent is false and empty, and stands where its parent does."""

    def __init__(self, file: File, node: yaml.Node, name: str = "", present: bool = True) -> None:
        self._file, self._node, self.name = file, node, name
        self._present = present and not is_null(node)

    def __bool__(self) -> bool:
        return self._present

    def __getitem__(self, key: str) -> "Field":
        entries = self._entries
        if self._file.any_case and key not in entries:
            key = self._spellings.get(key.lower(), key)
        node = entries.get(key)
        return Field(self._file, node or self._node, f"{self.name}.{key}".lstrip("."), node is not None)

    def __iter__(self) -> Iterator["Field"]:
        if self and not isinstance(self._node, yaml.SequenceNode):
            raise self.error("expected a list")
        for place, node in enumerate(self._node.value if self else ()):
            yield Field(self._file, node, f"{self.name}[{place}]")

    def error(self, problem: str) -> InputError:
        mark = self._node.start_mark
        return FieldError(self._file, mark.line, mark.column, self.name, problem)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {typed.lower(): typed for typed in reversed(self._entries)}

    @cached_property
    def _entries(self) -> dict[str, yaml.Node]:
        entries: dict[str, yaml.Node] = {}
        sources = [self._node] if self else []
        for source in sources:
            if not isinstance(source, yaml.MappingNode):
                raise self.error("expected keys with values")
            own: dict[str, yaml.Node] = {}
            for key, value in source.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in own:
                    raise Field(self._file, key, self.name).error("a key is repeated, or is not text")
                own[key.value] = value
            if merge := own.pop("<<", None):
                merged = merge.value if isinstance(merge, yaml.SequenceNode) else [merge]
                if len(sources) + len(merged) > _MAX_MERGES + 1:
                    raise self.error(
                        f"<< merges more maps than the limit of {_MAX_MERGES}: write the keys out"
                    )
                sources.extend(node for node in merged if node not in sources)
            entries = own | entries
        return entries

    def typed_keys(self) -> list[str]:
        return list(self._entries)

    def is_empty(self) -> bool:
        """Absent, or "", [] or {}."""
        return not (self and self._node.value)

    def is_map(self) -> bool:
        return bool(self) and isinstance(self._node, yaml.MappingNode)

    def texts(self) -> dict[str, str]:
        return {key: value.text() for key, value in self.items()}

    def items(self) -> list[tuple[str, "Field"]]:
        return [(key, self[key]) for key in self._entries]

    def text(self) -> str:
        if self and not isinstance(self._node, yaml.ScalarNode):
            raise self.error("expected one value")
        return self._file.fill(self._node.value) if self else ""

    def embedded(self) -> "Field":
        """The JSON or YAML that an annotation has as its text, whose keys are found in any letter case."""
        if self.is_map() or self.is_empty():
            return Field(self._file._replace(any_case=True), self._node, self.name, self.is_map())
        place = f"{self._file.name}, line {self._node.start_mark.line + 1}, within {self.name}"
        return next(
            documents(File(place, any_case=True), self.text()), Field(self._file, self._node, "", False)
        )

    def flag(self) -> bool:
        return self.text().lower() in ("true", "yes", "on")

    def is_false(self) -> bool:
        return isinstance(self._node, yaml.ScalarNode) and self.text().lower() in ("false", "no", "off")

    def quantity(self, most: int) -> Decimal:
        """A Kubernetes quantity, or 0 if it is absent."""
        if not self:
            return Decimal(0)
        match = _QUANTITY.fullmatch(self.text().strip())
        if not match or match[2] not in _UNITS:
            raise self.error(f"{quoted(self.text())} is not a quantity: write 2, 500m or 8Gi, for example")
        if (amount := Decimal(match[1]) * _UNITS[match[2]]) > most:
            raise self.error(f"{self.text()} is above the limit of {most:,}")
        return amount

    def count(self, most: int, default: int = 0) -> int:
        amount = self.quantity(most)
        if amount != int(amount):
            raise self.error(f"{self.text()} is not a whole number")
        return int(amount) if self else default


def _as_yaml(match: re.Match[str]) -> str:
    character = json.loads(f'"{match[0]}"')
    return f"\\U{ord(character):08x}" if character != "\\" else match[0]


def documents(file: File, text: str) -> Iterator[Field]:
    if re.match(r'\s*+\{\s*+"', text):
        text = _ONLY_IN_JSON.sub(_as_yaml, text)
    try:
        yield from (Field(file, node) for node in compose(text, _MAX_DEPTH, any_tag=True))
    except InputError as error:
        raise InputError(f"{file.name}: {error}") from None
