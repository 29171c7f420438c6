"""Turns a job file's YAML nodes into plain lists, maps and text."""

import yaml

from bidwire.jobfile.limits import MAX_DEPTH, MAX_FILE_BYTES
from bidwire.jobfile.values import NullWord
from bidwire.manifests.detect import scheduler_of
from bidwire.manifests.yaml_nodes import QUOTE_IT, compose, is_null
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import too_deep
from bidwire_shared.model.units import format_size, quoted


def parse_yaml(text: str) -> object:
    """Of a Kubernetes file, whose objects are translated from their nodes, this is the first."""
    size = 0

    def plain(node: yaml.Node, depth: int) -> object:
        nonlocal size
        size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if size > MAX_FILE_BYTES:
            raise _refusal(node, f"aliases expand the file past the limit of {format_size(MAX_FILE_BYTES)}")
        if isinstance(node, yaml.ScalarNode):
            return NullWord(node.value) if is_null(node) else node.value
        if depth > MAX_DEPTH:
            raise too_deep(MAX_DEPTH)
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, depth + 1) for item in node.value]
        entries: dict[str, object] = {}
        for key, value in node.value:
            if not isinstance(name := plain(key, depth + 1), str):
                raise _refusal(key, f"a key must be text: {QUOTE_IT}")
            if name in entries:
                raise _refusal(key, f"duplicate key {quoted(name)}: remove one of the two")
            entries[name] = plain(value, depth + 1)
        return entries

    nodes = [node for node in compose(text, MAX_DEPTH, any_tag=False) if not is_null(node)]
    documents = [plain(node, 1) for node in nodes]
    if documents[1:] and scheduler_of(documents[0]) != "Kubernetes":
        raise _refusal(nodes[1], "a second job starts here: keep one job in a file")
    return documents[0] if documents else None


def _refusal(node: yaml.Node, problem: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {problem}")
