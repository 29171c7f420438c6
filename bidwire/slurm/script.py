"""Reads a batch script and the options in its #SBATCH lines, by sbatch's rules."""

import codecs
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from bidwire.slurm.runtime.arguments import Option, Word
from bidwire.slurm.runtime.options import SBATCH
from bidwire.slurm.runtime.refusal import Refusal
from bidwire_shared.model.units import format_size, quoted

MAX_SCRIPT_BYTES = 4 * 2**20
_DIRECTIVE = re.compile(r"#(?:SBATCH|SLURM(?=\s+-))(.*)", re.DOTALL)
_PIECE = re.compile(
    r"""\\(?P<escaped>\S?)|(?P<quote>["'])(?P<quoted>(?:\\.|(?!(?P=quote)).)*+)(?P=quote)|(?P<plain>[^\\"'\#\s]+)|(?P<other>.)""",
    re.ASCII | re.DOTALL,
)


class Script(NamedTuple):
    """`path` is empty for one that came from standard input or from --wrap."""

    text: bytes
    name: str
    path: str = ""


class Directives(NamedTuple):
    options: list[Option]
    notes: list[str]


def read_script(path: str | None) -> Script:
    """None is standard input. The copy lacks Windows' BOM and CRs, with which no shell could run it."""
    name = os.path.basename(path) if path else "sbatch"
    try:
        if path is None:
            text = sys.stdin.buffer.read(MAX_SCRIPT_BYTES + 1)
        else:
            with open(path, "rb") as file:
                text = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise Refusal(f"cannot read the script {quoted(path or '-', 200)}: {error.strerror}") from None
    if len(text) > MAX_SCRIPT_BYTES:
        raise Refusal(
            f"{name} is above the limit of {format_size(MAX_SCRIPT_BYTES)}: move its data into a file"
        )
    if b"\0" in text:
        raise Refusal(f"{name} has NUL bytes: save a script as UTF-8, and give a program with sbatch --wrap")
    text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if b"\n" not in text.rstrip():
        text = text.replace(b"\r", b"\n")
    if not re.match(rb"#![ \t]*\S", text):
        raise Refusal(f"{name}, line 1: a batch script starts with #! and its interpreter, as in #!/bin/bash")
    return Script(text, name, os.path.abspath(path) if path else "")


def directives(script: Script) -> Directives:
    """They end at the first command. The words of all lines are read as one command line."""
    words: list[Word] = []
    unread: dict[str, list[int]] = {}
    has_begun = False
    for number, line in enumerate(os.fsdecode(script.text).split("\n"), 1):
        stripped = line.lstrip(" \t\r\f\v")
        if has_begun:
            if "<<" in line:  # What follows may be another script's.
                break
            if line.startswith("#SBATCH"):
                unread.setdefault("#SBATCH after the first command", []).append(number)
        elif found := _DIRECTIVE.match(line):
            words += _words(found[1], f"{script.name}, line {number}")
        elif stripped.startswith("#SBATCH"):
            unread.setdefault("an indented #SBATCH", []).append(number)
        elif line.startswith(("#PBS ", "#BSUB ")):
            unread.setdefault(line.split()[0], []).append(number)
        else:
            has_begun = stripped[:1] not in ("", "#")
    options, others = SBATCH.read(words)
    if others and others[0].text.lower() in ("hetjob", "packjob"):
        raise Refusal(f"{others[0].where}: a job's nodes are all alike: submit a job for each part")
    if wrap := next((option for option in options if option.name == "wrap"), None):
        raise wrap.refusal("that is for the command line: put the command in the script")
    if others:
        raise Refusal(
            f"{others[0].where}: {quoted(others[0].text)} is neither an option nor its value:"
            " write --option=value, with plain hyphens, quotes around spaces and # before a comment"
        )
    notes = [
        f"{script.name}, line {', '.join(map(str, lines[:8]))}: {what} is a comment, so it changes nothing"
        for what, lines in unread.items()
    ]
    return Directives(options, notes)


def _words(line: str, where: str) -> Iterator[Word]:
    word = ""
    for piece in _PIECE.finditer(f"{line} "):
        if not (other := piece["other"]):
            word += piece["plain"] or piece["escaped"] or re.sub(r"\\(.)", r"\1", piece["quoted"] or "")
            continue
        if other in "\"'":
            raise Refusal(f"{where}: the {other} is never closed: close it, or put a backslash before it")
        if word:
            yield Word(word, where)
        if other == "#":
            return
        word = ""
