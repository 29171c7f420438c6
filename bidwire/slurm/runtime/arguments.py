"""Reads options as Slurm's commands do, by getopt_long's rules, and remembers where each one stood."""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple

from .refusal import Refusal

_DECLARED = re.compile(r"(?:-(\w),)?([\w-]+)(=|\[=\]|)")


class Word(NamedTuple):
    text: str
    # Such as "job.sh, line 3". Empty on a command line.
    where: str = ""


class Option(NamedTuple):
    """`name` is the long one in full, however it was typed. A flag's `value` is empty."""

    name: str
    value: str
    where: str = ""

    def refusal(self, why: str) -> Refusal:
        # What is exported may be a secret.
        value = f"={self.value[:80]}" if self.value and self.name != "export" else ""
        return _refusal(self.where, f"--{self.name}{value}: {why}")

    def number(self, least: int = 1, most: int = 2**31) -> int:
        if not (re.fullmatch(r"[+-]?[0-9]{1,10}", self.value) and least <= int(self.value) <= most):
            raise self.refusal(f"give a whole number from {least} to {most:,}")
        return int(self.value)


class Grammar:
    """A command's options, declared like `-t,time=`, `exclusive[=]` and `-H,hold`, with spaces between."""

    def __init__(self, declared: str) -> None:
        found = _DECLARED.findall(declared)
        self.takes: dict[str, str] = {name: takes for _, name, takes in found}
        self._short: dict[str, str] = {letter: name for letter, name, _ in found if letter}

    def read(self, words: Iterable[Word], *, anywhere: bool = False) -> tuple[list[Option], list[Word]]:
        """The options, and the other words. The first of those ends the options, unless `anywhere`."""
        options: list[Option] = []
        others: list[Word] = []
        rest = list(words)[::-1]
        while rest:
            word = rest.pop()
            if word.text == "--":
                break
            if word.text.startswith("--"):
                options.append(self._long(word, rest))
            elif word.text.startswith("-") and word.text != "-":
                options += self._letters(word, rest)
            else:
                others.append(word)
                if not anywhere:
                    break
        return options, others + rest[::-1]

    def read_argv(self, argv: list[str], *, anywhere: bool = False) -> tuple[list[Option], list[str]]:
        options, others = self.read(map(Word, argv), anywhere=anywhere)
        return options, [word.text for word in others]

    def _long(self, word: Word, rest: list[Word]) -> Option:
        typed, equals, value = word.text[2:].partition("=")
        names = [typed] if typed in self.takes else [name for name in self.takes if name.startswith(typed)]
        if not names:
            raise _refusal(word.where, f"--{typed[:80]} is not an option here{self._likely(typed)}")
        if len(names) > 1:
            raise _refusal(word.where, f"--{typed} is ambiguous: write --{' or --'.join(sorted(names)[:6])}")
        option = Option(names[0], value, word.where)
        if equals and not self.takes[option.name]:
            raise option.refusal("it takes no value")
        return _with_next(option, rest) if not equals and self.takes[option.name] == "=" else option

    def _letters(self, word: Word, rest: list[Word]) -> list[Option]:
        options: list[Option] = []
        for at, letter in enumerate(word.text[1:], 2):
            if letter not in self._short:
                raise _refusal(word.where, f"-{letter} is not an option here")
            option = Option(self._short[letter], "", word.where)
            takes = self.takes[option.name]
            if takes == "=" and not word.text[at:]:
                return [*options, _with_next(option, rest)]
            if takes:
                return [*options, option._replace(value=word.text[at:])]
            options.append(option)
        return options

    def _likely(self, typed: str) -> str:
        import difflib

        close = difflib.get_close_matches(typed[:80], self.takes, 1, 0.8)
        return f": did you mean --{close[0]}?" if close else ""


def _with_next(option: Option, rest: list[Word]) -> Option:
    if not rest:
        raise option.refusal("it needs a value")
    return option._replace(value=rest.pop().text)


def _refusal(where: str, text: str) -> Refusal:
    return Refusal(f"{where}: {text}" if where else text)


def by_name(options: Iterable[Option]) -> dict[str, Option]:
    """The last one counts."""
    return {option.name: option for option in options}
