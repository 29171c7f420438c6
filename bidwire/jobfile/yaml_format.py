"""Reads YAML with every scalar left as it was typed.

PyYAML's loaders make `NO` false and `010` eight, keep the last of two equal keys, and expand aliases
without bound. So the document is built here, from the parser's events.
"""

from collections.abc import Iterator
from typing import Any

import yaml

from bidwire.jobfile.limits import MAX_DEPTH, MAX_FILE_BYTES, too_deep
from bidwire.jobfile.values import NullWord
from bidwire.manifests.detect import scheduler_of
from bidwire.manifests.field import LOADER, NULL_WORDS
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import format_size, quoted

_HARMLESS_TAGS = {None} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")
}
_QUOTE_IT = "put text in quotes if it has ': ' in it or starts with punctuation"


def parse_yaml(text: str) -> object:
    try:
        return _Builder(yaml.parse(text, LOADER)).only_document()
    except yaml.MarkedYAMLError as error:
        # Newer builds of libyaml look ahead, and so reach a limit of their own before ours.
        if "nesting depth" in str(error.problem):
            raise too_deep() from None
        line = error.problem_mark.line if error.problem_mark else 0
        lines = text.split("\n")
        tabbed = line < len(lines) and lines[line].lstrip(" ").startswith("\t")
        fix = "indent with spaces, not tabs" if tabbed else f"check the indentation, and {_QUOTE_IT}"
        if line < len(lines) and "{{" in lines[line] and not tabbed:
            fix = 'put text that has a placeholder in quotes, as in "--lr={{lr}}"'
        raise InputError(f"line {line + 1}: not valid YAML ({error.problem}): {fix}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"not valid YAML ({error.reason}): save it as plain UTF-8 text") from None


def _refusal(event: Any, problem: str) -> InputError:
    return InputError(f"line {event.start_mark.line + 1}: {problem}")


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        # The document's size so far with its aliases written out, and each anchor's value and size.
        self._size = 0
        self._anchors: dict[str, tuple[object, int]] = {}

    def only_document(self) -> object:
        """Of a Kubernetes file, whose objects have a reader of their own, this is the first."""
        document = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and not isinstance(value := self._value(event, 1), NullWord):
                if document is None:
                    document = value
                elif scheduler_of(document) != "Kubernetes":
                    raise _refusal(event, "a second job starts here: keep one job in a file")
        return document

    def _value(self, event: Any, depth: int) -> object:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if event.tag not in _HARMLESS_TAGS:
            raise _refusal(event, f"YAML reads {quoted(event.tag)} as a tag: put the value in quotes")
        size_before = self._size
        self._size += 1
        value: object
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value)
            is_null = not event.style and not event.tag and event.value in NULL_WORDS
            value = NullWord(event.value) if is_null else event.value
        elif depth > MAX_DEPTH:
            raise too_deep()
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._map(depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before
        return value

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _map(self, depth: int) -> dict[str, object]:
        entries: dict[str, object] = {}
        for event in self._until_end():
            key = self._value(event, depth + 1)
            if isinstance(key, dict):
                raise _refusal(
                    event, "YAML reads {{ as the start of a map: put text that starts so in quotes"
                )
            if not isinstance(key, str):
                raise _refusal(event, f"a key must be text: {_QUOTE_IT}")
            if key in entries:
                raise _refusal(event, f"duplicate key {quoted(key)}: remove one of the two")
            entries[key] = self._value(next(self._events), depth + 1)
        return entries

    def _alias(self, event: Any) -> object:
        if event.anchor not in self._anchors:
            raise _refusal(event, f"the alias {quoted('*' + event.anchor)} has no anchor before it")
        value, size = self._anchors[event.anchor]
        self._size += size
        if self._size > MAX_FILE_BYTES:
            raise _refusal(event, f"aliases expand the file past the limit of {format_size(MAX_FILE_BYTES)}")
        return value
