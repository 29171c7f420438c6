"""The JSON Schema of each kind of value in a job file."""

from typing import Any

from bidwire_shared.model.job import MAX_REPLICAS, MAX_TASKS

Shape = dict[str, Any]

MAX_WEIGHT = 10**6


def number(least: int, most: int) -> Shape:
    return {"type": "integer", "minimum": least, "maximum": most}


def or_word(shape: Shape, word: str) -> Shape:
    return {"anyOf": [shape, {"const": word}]}


def record(**properties: Shape) -> Shape:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _with_unit(pattern: str, *examples: str) -> Shape:
    return {
        "anyOf": [{"type": "string", "pattern": pattern}, {"enum": [0, "0", "none"]}],
        "examples": list(examples),
    }


_DECIMAL = r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"

# An editor's YAML parser makes numbers and booleans of what Bidwire keeps as text.
TEXT: Shape = {"type": ["string", "number", "boolean"]}
TEXTS: Shape = {"anyOf": [TEXT, {"type": "array", "items": TEXT}]}
AMOUNT: Shape = {"type": ["number", "string"], "minimum": 0, "pattern": f"^{_DECIMAL} *[mM]?$"}
SIZE = _with_unit(f"^{_DECIMAL} *([KMGTPkmgtp][iI]?[Bb]?|[Bb](ytes?)?)$", "512MiB", "8GB")
DURATION = _with_unit(f"^({_DECIMAL} *[SMHDWsmhdw][A-Za-z]* *)+$|^[0-9]+([-:][0-9]+)+$", "90s", "1h30m")
VARIABLES: Shape = {
    "type": "object",
    "propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$"},
    "additionalProperties": TEXT,
}
MATRIX: Shape = {"type": "object", "additionalProperties": TEXTS | {"minItems": 1}}
_INPUT: Shape = {
    "anyOf": [
        {"type": "string"},
        record(
            source=TEXT,
            target=TEXT,
            data=TEXT,
            sha256={"type": "string", "pattern": "^(sha256:)?[0-9a-fA-F]{64}$"},
        ),
    ]
}
INPUTS: Shape = {"anyOf": [_INPUT, {"type": "array", "items": _INPUT}]}
VERIFY: Shape = {
    "anyOf": [
        record(replicas=number(2, MAX_REPLICAS), agree=number(2, MAX_REPLICAS)),
        {"type": "string", "pattern": "^([0-9]+/[0-9]+|none)$"},
    ]
}
_SHARE = record(weight=number(0, MAX_WEIGHT), min=number(0, MAX_TASKS), max=number(0, MAX_TASKS))
POOLS: Shape = {
    "anyOf": [
        TEXTS,
        {
            "type": "object",
            "additionalProperties": {"anyOf": [_SHARE, number(0, MAX_WEIGHT), {"type": "null"}]},
        },
    ],
    "examples": ["auto"],
}
