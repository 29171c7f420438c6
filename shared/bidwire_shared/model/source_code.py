"""Finds the words of a command that a program other than a shell reads as source code."""

import re
from collections.abc import Iterator, Sequence

SOURCE_CODE = "in the source code of"

# Each interpreter, and the flags after which its code follows.
_FLAGS = {
    "python": r"-[a-zA-Z]*c",
    "perl": r"-[a-zA-Z0-9]*[eE]",
    "ruby": r"-[a-zA-Z]*e",
    "node": r"-p?e|-p|--eval|--print",
    "Rscript": r"-e",
    "R": r"-e",
    "julia": r"-[eE]|--eval",
    "lua": r"-e",
    "php": r"-r",
    "octave": r"--eval",
    "matlab": r"-batch|-r",
    "gnuplot": r"-e",
    "psql": r"-[a-zA-Z]*c|--command",
    "mysql": r"-[a-zA-Z]*e|--execute",
    "duckdb": r"-c",
    "sed": r"-[a-zA-Z]*e",
}
# For these, the code is the operand at this place, unless a flag gave it.
_OPERAND = {"awk": 0, "sed": 0, "jq": 0, "sqlite": 1, "duckdb": 1}
_ALIASES = {"pypy": "python", "ipython": "python", "nodejs": "node", "gawk": "awk", "mawk": "awk"}
# How many values follow each flag of those.
_VALUES = {"-v": 1, "-F": 1, "--arg": 2, "--argjson": 2, "--rawfile": 2, "--slurpfile": 2, "-separator": 1}


def language_of(word: str) -> str | None:
    name = word.rpartition("/")[2].rstrip("0123456789.")
    name = _ALIASES.get(name, name)
    return name if name in _FLAGS or name in _OPERAND else None


def code_positions(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Each such word's place, and its risk. The program may follow others, as in `uv run python -c CODE`."""
    language, operands, skipped = None, 0, 0
    for at, word in enumerate(words):
        if skipped:
            skipped -= 1
        elif not language or (operands > _OPERAND.get(language, 0) and language_of(word)):
            language, operands = language_of(word), 0
        elif operands <= _OPERAND.get(language, 0) and re.fullmatch(_FLAGS.get(language, "(?!)"), word):
            skipped = 1
            if at + 1 < len(words):
                yield at + 1, f"{SOURCE_CODE} {language}"
            operands += language == "sed" and not any(
                later.startswith("-") for later in words[at + 2 : at + 3]
            )
        elif word.startswith("-"):
            takes_value = word in ("-W", "-X") and language == "python"
            skipped = _VALUES.get(word, 0) if language in _OPERAND else int(takes_value)
            # The code is in a file or a module, and what follows is its data.
            operands += word in ("-f", "-m")
        else:
            if operands == _OPERAND.get(language):
                yield at, f"{SOURCE_CODE} {language}"
            operands += 1


def reads_code_from_input(words: Sequence[str]) -> str:
    """The risk for what a command such as `python -` gets on its standard input, if it runs that."""
    for at, word in enumerate(words):
        if (language := language_of(word)) and language not in ("awk", "sed", "jq"):
            operands = [rest for rest in words[at + 1 :] if rest == "-" or not rest.startswith("-")]
            is_database = language in ("psql", "mysql", "sqlite", "duckdb")
            return f"{SOURCE_CODE} {language}" if is_database or operands[:1] in ([], ["-"], ["<<<"]) else ""
    return ""
