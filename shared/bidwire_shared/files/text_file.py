"""Reads a file that a person wrote, such as a job file or the requester's configuration."""

import io
import re
import sys
from typing import Any

from bidwire_shared.errors import InputError
from bidwire_shared.model.units import format_size, quoted

STDIN = "-"

_TOML_KEY_PART = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)"""


def read_text(path: str, kind: str, most_bytes: int) -> str:
    """The text of a file or of standard input, with every kind of line end as \\n."""
    try:
        if path != STDIN:
            with open(path, "rb") as file:
                data = file.read(most_bytes + 1)
        else:
            data = sys.stdin.buffer.read(most_bytes + 1) if sys.stdin else b""
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {kind}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > most_bytes:
        raise InputError(f"larger than the limit of {format_size(most_bytes)} for a {kind}")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text: save the file as UTF-8") from None


def syntax_error(text: str, line: int, column: int, problem: str, advice: str) -> InputError:
    """Shows the character at fault, which may be invisible, and not its line, which may hold a secret."""
    found = "".join(text.split("\n", line)[line - 1 : line])[column - 1 : column]
    place = f"line {line}, column {column}" + (f", at {quoted(found)}" if found else "")
    return InputError(f"{place}: {problem}: {advice}")


def too_deep(most_levels: int) -> InputError:
    return InputError(f"lists and maps nest deeper than the limit of {most_levels} levels")


def parse_toml(text: str, most_levels: int) -> dict[str, Any]:
    """A fraction stays text, so that 1.10 is not 1.1. The caller checks the exact depth."""
    import tomllib

    # tomllib takes quadratic time over a dotted key. Text in strings matches too, hence the wide margin.
    if any(run[1] for run in re.finditer(f"{_TOML_KEY_PART}{{1,100}}+({_TOML_KEY_PART})?", text)):
        raise too_deep(most_levels)
    try:
        # The added line end makes tomllib give a line number for a fault in the last line too.
        return tomllib.loads(text + "\n", parse_float=str)
    except ValueError as error:
        raise _toml_error(text, str(error)) from None
    except RecursionError:
        raise too_deep(most_levels) from None


def _toml_error(text: str, message: str) -> InputError:
    if not (found := re.fullmatch(r"(.*) \(at line (\d+), column (\d+)\)", message)):
        return InputError(f"not valid TOML: {message[:200]}")
    problem, line = found[1][:200], int(found[2])
    if problem == "Cannot overwrite a value":
        # tomllib names only the line on which the value ends.
        keys = re.findall(r"""(?m)^[ \t]*+([\w."'-]++)[ \t]*+=""", "\n".join(text.split("\n")[:line]))
        problem += "".join(f" of {quoted(key)}" for key in keys[-1:])
    advice = 'set each key once. Text, sizes and durations need quotes, as in "8GiB"'
    return syntax_error(text, line, int(found[3]), f"not valid TOML ({problem})", advice)
