"""The JSON Schema of each kind of value in a job file."""

from typing import Any

from bidwire_shared.model.job import MAX_REPLICAS, MAX_TASKS

Schema = dict[str, Any]

MAX_WEIGHT = 10**6


def number(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def or_word(shape: Schema, word: str) -> Schema:
    return {"anyOf": [shape, {"const": word}]}


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _with_unit(pattern: str, *examples: str) -> Schema:
    return {
        "anyOf": [{"type": "string", "pattern": pattern}, {"enum": [0, "0", "none"]}],
        "examples": list(examples),
    }


_DECIMAL = r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"

# An editor's YAML parser makes numbers and booleans of what Bidwire keeps as text.
TEXT: Schema = {"type": ["string", "number", "boolean"]}
TEXTS: Schema = {"anyOf": [TEXT, {"type": "array", "items": TEXT}]}
AMOUNT: Schema = {"type": ["number", "string"], "minimum": 0, "pattern": f"^{_DECIMAL} *[mM]?$"}
SIZE = _with_unit(f"^{_DECIMAL} *([KMGTPkmgtp][iI]?[Bb]?|[Bb](ytes?)?)$", "512MiB", "8GB")
DURATION = _with_unit(f"^({_DECIMAL} *[SMHDWsmhdw][A-Za-z]* *)+$|^[0-9]+([-:][0-9]+)+$", "90s", "1h30m")
VARIABLES: Schema = {
    "type": "object",
    "propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$"},
    "additionalProperties": TEXT,
}
VOLUMES: Schema = {
    "anyOf": [TEXTS, {"type": "object", "additionalProperties": TEXT}],
    "examples": ["cache=100GiB:ssd"],
}
MATRIX: Schema = {"type": "object", "additionalProperties": TEXTS | {"minItems": 1}}
_INPUT: Schema = {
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
INPUTS: Schema = {"anyOf": [_INPUT, {"type": "array", "items": _INPUT}]}
VERIFY: Schema = {
    "anyOf": [
        record(replicas=number(2, MAX_REPLICAS), agree=number(2, MAX_REPLICAS)),
        {"type": "string", "pattern": "^([0-9]+/[0-9]+|none)$"},
    ]
}
_SHARE = record(weight=number(0, MAX_WEIGHT), min=number(0, MAX_TASKS), max=number(0, MAX_TASKS))
POOLS: Schema = {
    "anyOf": [
        TEXTS,
        {
            "type": "object",
            "additionalProperties": {"anyOf": [_SHARE, number(0, MAX_WEIGHT), {"type": "null"}]},
        },
    ],
    "examples": ["auto"],
}
