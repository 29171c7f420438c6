"""The YAML reader of job files and manifests. It gives nodes, whose scalars are left as they were typed.

PyYAML's loaders would make `NO` false and `010` eight, and keep the last of two equal keys.
"""

import re
from collections.abc import Iterator

import yaml

from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import syntax_error, too_deep
from bidwire_shared.model.units import quoted

QUOTE_IT = "put text in quotes if it has ': ' or '{{' in it, or starts with punctuation"

_NULL = "tag:yaml.org,2002:null"
_HARMLESS_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}


class _Loader(yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader):  # type: ignore[misc]
    """Of YAML's guesses at a plain scalar's type, it makes only that of null."""


_Loader.add_implicit_resolver(_NULL, re.compile(r"(?:~|null|Null|NULL|)\Z"), ["~", "n", "N", ""])


def compose(text: str, most_levels: int, any_tag: bool) -> Iterator[yaml.Node]:
    """Each document. An alias is its anchor's very node, so nothing is expanded."""
    try:
        # libyaml composes by recursion in C, which deep nesting would crash.
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > most_levels:
                raise too_deep(most_levels)
            if not any_tag and (tag := getattr(event, "tag", None)) and tag not in _HARMLESS_TAGS:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise InputError(f"line {line}: YAML reads {quoted(tag)} as a tag: put the value in quotes")
        yield from yaml.compose_all(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # Newer builds of libyaml look ahead, and so reach a limit of their own before ours.
        if "nesting depth" in str(error.problem):
            raise too_deep(most_levels) from None
        line, column = (mark.line + 1, mark.column + 1) if (mark := error.problem_mark) else (1, 1)
        problem = f"not valid YAML ({', '.join(filter(None, (error.context, error.problem)))})"
        advice = f"use plain spaces, not tabs or no-break spaces, and {QUOTE_IT}"
        raise syntax_error(text, line, column, problem, advice) from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"not valid YAML ({error.reason}): save it as plain UTF-8 text") from None


def is_null(node: yaml.Node) -> bool:
    return node.tag == _NULL
