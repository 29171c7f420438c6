"""Label selectors in the syntax of Kubernetes, with `favour_` for a preference."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

import msgspec

from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted

MAX_SELECT_LENGTH = 16_384

Operator = Literal["in", "notin", "exists", "absent", ">", "<"]

_WORD = r"""[^\s,=!<>()"'&|;\x00-\x1f\x7f-\x9f]++"""
_VALUE = rf"""(?:"[^"\x00-\x1f\x7f-\x9f]*"|'[^'\x00-\x1f\x7f-\x9f]*'|{_WORD})"""
_TERM = re.compile(
    rf"""\s*+(?P<text>
        !\s*+(?P<absent>{_WORD})
      | (?P<key>{_WORD})(?:
            \s*+(?P<sign>==|=|!=|>|<)\s*+(?P<value>{_VALUE})?
          | \s++(?P<word>(?ai:in|notin))\s*+\((?P<values>\s*+{_VALUE}(?:\s*+,\s*+{_VALUE})*)\s*+\)
        )?
    )\s*+(?:,|\Z)""",
    re.VERBOSE,
)
_FAVOUR = re.compile(r"favou?r_", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_OPERATORS: dict[str, Operator] = {
    "": "exists",
    "=": "in",
    "==": "in",
    "in": "in",
    "!=": "notin",
    "notin": "notin",
    ">": ">",
    "<": "<",
}


class Selector(msgspec.Struct, frozen=True):
    """One condition on a node's labels. `key` has no `favour_` prefix, and `text` is as it was typed."""

    key: str
    operator: Operator
    values: tuple[str, ...]
    favoured: bool
    text: str

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "exists":
                return value is not None
            case "absent":
                return value is None
        if value is None or not _NUMBER.fullmatch(value):
            return False
        bound = float(self.values[0])
        return float(value) > bound if self.operator == ">" else float(value) < bound


@lru_cache(maxsize=1024)
def parse_selectors(text: str) -> tuple[Selector, ...]:
    """The selectors of a comma-separated list, all of which must match."""
    if len(text) > MAX_SELECT_LENGTH:
        raise InputError(f"the selectors are longer than the limit of {MAX_SELECT_LENGTH:,} characters")
    text = text.strip()
    selectors = []
    position = 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            rest = text[position:].strip()
            raise InputError(f"cannot read the selector {quoted(rest)}: {_likely_fix(rest)}")
        selectors.append(_selector(term))
        position = term.end()
    return tuple(selectors)


def write_selector(selector: Selector) -> str:
    """Text that `parse_selectors` reads as this one selector."""
    key, operator = "favour_" * selector.favoured + selector.key, selector.operator
    if not re.fullmatch(_WORD, selector.key):
        raise InputError(f"{quoted(selector.key)} cannot name a label: leave out spaces and punctuation")
    values = [_written_value(value) for value in selector.values]
    if operator in ("exists", "absent"):
        if values:
            raise InputError(f"a test for whether {quoted(key)} exists takes no values: remove them")
        return "!" * (operator == "absent") + key
    if len(values) == 1:
        return key + {"in": "=", "notin": "!="}.get(operator, operator) + values[0]
    if not values or operator in (">", "<"):
        raise InputError(f"the selector on {quoted(key)} has {len(values)} values: give it one")
    return f"{key} {operator} ({', '.join(values)})"


def _written_value(value: str) -> str:
    for text in (value, f'"{value}"', f"'{value}'"):
        if re.fullmatch(_WORD if text is value else _VALUE, text):
            return text
    raise InputError(f"{quoted(value)} cannot be a label's value: it has control characters or both quotes")


def _selector(term: re.Match[str]) -> Selector:
    text, key = term["text"].strip(), term["absent"] or term["key"]
    operator = "absent" if term["absent"] else _OPERATORS[(term["sign"] or term["word"] or "").lower()]
    typed = [term["value"] or ""] if term["sign"] else re.findall(_VALUE, term["values"] or "")
    values = tuple(value[1:-1] if value.startswith(("'", '"')) else value for value in typed)
    if operator in (">", "<") and not _NUMBER.fullmatch(values[0]):
        raise InputError(f"the selector {quoted(text)} needs a plain number after {operator}")
    if term["sign"] and not term["value"]:
        # Most often a shell variable that was not set, so the job would wait for ever.
        raise InputError(f'the selector {quoted(text)} has no value: give one, or "" for an empty label')
    if favour := _FAVOUR.match(key):
        key = key[favour.end() :]
        if not key:
            raise InputError(f"the selector {quoted(text)} names no label: write favour_disk=ssd, say")
    return Selector(key, operator, values, favour is not None, text)


def _likely_fix(rest: str) -> str:
    if re.match(rf"{_WORD}\s*[<>]=", rest):
        return "numbers are compared with > and < only"
    if re.match(rf"{_WORD}\s+(not\s*)?in\b", rest, re.IGNORECASE):
        return "write a list as key in (a, b) or key notin (a, b)"
    return (
        "write key=value, key!=value, key in (a, b), key notin (a, b), key, !key, key>n or key<n,"
        " join several with commas, and put a value that has spaces in quotes"
    )
