"""Finds how each placeholder stands in a shell script, so that its value can be put in as text.

A value is never written where the placeholder stood. It is assigned to a variable before the script's
first word, where the quoting is known, and the placeholder becomes a reference to that variable. So even a
script that is misread here cannot run a value. Where a shell would read the reference's result as code
again, the place has a `risk`, and takes only values that mean nothing to a shell.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from bidwire_shared.errors import InputError
from bidwire_shared.model.source_code import code_positions, reads_code_from_input

# Go's templates, such as Docker's {{.Id}} and {{json .State}}, do not match.
PLACEHOLDER = re.compile(r"\{\{ *+([^\W\d][\w.-]*+) *+\}\}")
ARITHMETIC = "in arithmetic"
MAX_NESTING = 32

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "$SHELL", "${SHELL}", "$BASH"})
# These hand their arguments to a shell, or are shells with other rules for quotes.
_REREADERS = frozenset({"eval", "trap", "alias", "let", "ssh", "su", "watch", "fish", "csh", "tcsh"})
_BEFORE_PROGRAM = re.compile(
    r"if|then|elif|else|while|until|do|time|exec|command|builtin|sudo|(?:/usr/bin/)?env|nohup|nice|timeout|[!{]"
    r"|doas|setsid|stdbuf|sshpass|xargs|[-0-9].*|\w+=.*",
    re.DOTALL,
)
_COMPARISONS = frozenset({"-eq", "-ne", "-lt", "-le", "-gt", "-ge"})
_HERE_DOCUMENT = re.compile(r"""<<(?!<)(-?)[ \t]*+((?:'[^'\n]*+'|"[^"\n]*+"|[^\s;&|()<>'"])++)""")
_HERE_STRING = "<<<"
_SECOND_SHELL = "in the script of a second shell"
_FILLER = re.compile(r"[ \t]++|\\\n|#[^\n]*+|[<>][&|]?")
_SUBSCRIPT = re.compile(r"\w++(?=\[[^\]\[\n]*+\]\+?=)")
_UNQUOTE = str.maketrans("", "", "'\"\\")
_BARE, _SINGLE, _DOUBLE, _LITERAL = '"%s"', "'\"%s\"'", "%s", ""


class Edit(NamedTuple):
    """Replaces script[start:end]. Without a `name`, by `form`. With one, by `form` around a reference to
    the variable, or by the value itself where `form` is empty."""

    start: int
    end: int
    form: str
    name: str = ""
    risk: str = ""


class _Word(NamedTuple):
    text: str
    edits: range


@lru_cache(maxsize=64)
def edits_of(script: str, names: frozenset[str]) -> tuple[Edit, ...]:
    """What must change for the placeholders with these names, from the script's start to its end."""
    scanner = _Scanner(script, names)
    scanner.commands(len(script))
    return tuple(sorted(scanner.edits))


def script_positions(words: Sequence[str]) -> Iterator[int]:
    """Which of a command's words are the script of a `sh -c`, as in `sudo bash -euo pipefail -c SCRIPT`."""
    in_options = has_c = is_operand = False
    for position, word in enumerate(words):
        if is_operand:
            is_operand = False
        elif in_options and re.fullmatch(r"[-+][\w-]*", word):
            short = "" if word.startswith("--") else word
            has_c = has_c or "c" in short
            is_operand = "o" in short.lower() or word in ("--rcfile", "--init-file")
        elif has_c:
            yield position
            in_options = has_c = False
        else:
            in_options = is_shell(word)


def rereading_risk(words: Sequence[str]) -> str:
    """The risk for a command's arguments, if its program gives them to a shell."""
    program = _program(words)
    return f"in what {program} reads as code" if program in _REREADERS else ""


def gives_to_shell(words: Sequence[str]) -> bool:
    return bool(rereading_risk(words)) or any(map(is_shell, words))


def is_shell(word: str) -> bool:
    return word.rpartition("/")[2] in _SHELLS


def _program(words: Sequence[str]) -> str:
    for before, word in itertools.pairwise(("", *words)):
        name = word.rpartition("/")[2]
        # After an option, as in `sudo -u bob ssh`, a word may be the option's value.
        is_value = before.startswith("-") and name not in _REREADERS and name not in _SHELLS
        if not (is_value or _BEFORE_PROGRAM.fullmatch(word)):
            return name
    return ""


class _Scanner:
    """Each method reads one construct, from `at` to no further than `end`."""

    def __init__(self, script: str, names: frozenset[str]) -> None:
        self.edits: list[Edit] = []
        self._text = script
        self._names = names
        self._at = 0
        self._depth = 0

    def commands(self, end: int, until_parenthesis: bool = False) -> None:
        text = self._text
        words: list[_Word] = []
        documents: list[tuple[re.Match[str], int]] = []
        # For each command since the last line end, the risk if it reads its standard input as code.
        runs_input: list[str] = []
        # Where the edits of the present pipeline begin.
        pipeline = len(self.edits)
        parentheses = cases = 0
        in_test = False
        while self._at < end:
            if document := _HERE_DOCUMENT.match(text, self._at, end):
                documents.append((document, len(runs_input)))
                self._at = document.end()
            elif text.startswith(_HERE_STRING, self._at, end):
                words.append(_Word(_HERE_STRING, range(len(self.edits), len(self.edits))))
                self._at += len(_HERE_STRING)
            elif filler := _FILLER.match(text, self._at, end):
                self._at = filler.end()
            elif text.startswith("((", self._at):
                self._bracketed(end, "()", ARITHMETIC)
            elif (mark := text[self._at]) in ";&|()\n":
                runs_input.append(self._judge(words, pipeline))
                if mark != "|" or text.startswith("||", self._at):
                    pipeline = len(self.edits)
                words = []
                self._at += 1
                if mark == "(":
                    parentheses += 1
                elif mark == ")" and parentheses:
                    parentheses -= 1
                elif mark == ")" and until_parenthesis and not cases:
                    return
                elif mark == "\n":
                    for document, command in documents:
                        self._here_document(end, document, runs_input[command])
                    documents, runs_input = [], []
            else:
                word = self._word(end)
                if not words or words[-1].text in ("then", "do", "else", "{"):
                    cases = max(0, cases + (word.text == "case") - (word.text == "esac"))
                in_test = word.text == "[[" or (in_test and word.text != "]]")
                if in_test and words and _COMPARISONS & {word.text, words[-1].text}:
                    self._restrict(range(words[-1].edits.start, word.edits.stop), ARITHMETIC)
                words.append(word)
        self._judge(words, pipeline)

    def _judge(self, words: list[_Word], pipeline: int) -> str:
        """Mark what a command would read as code. Return the risk, if that includes its standard input."""
        texts = [word.text for word in words]
        if risk := rereading_risk(texts):
            self._restrict(range(words[0].edits.start, words[-1].edits.stop), risk)
        scripts = list(script_positions(texts))
        code = dict.fromkeys(scripts, _SECOND_SHELL) | dict(code_positions(texts))
        is_second_shell = not scripts and _program(texts) in _SHELLS
        on_input = _SECOND_SHELL if is_second_shell else "" if code else reads_code_from_input(texts)
        if on_input:
            code = {at: on_input for at, before in enumerate(texts[:-1], 1) if before == _HERE_STRING}
            # A shell with an operand runs that file, and what is piped to it is the file's data.
            if not is_second_shell or is_shell(texts[-1]) or texts[-1].startswith("-"):
                self._restrict(range(pipeline, words[0].edits.start), on_input)
        for position, code_risk in code.items():
            self._restrict(words[position].edits, code_risk)
        return _SECOND_SHELL if risk else on_input

    def _restrict(self, edits: range, risk: str) -> None:
        for at in edits:
            self.edits[at] = self.edits[at]._replace(risk=self.edits[at].risk or risk)

    def _word(self, end: int) -> _Word:
        text, start, first = self._text, self._at, len(self.edits)
        if array := _SUBSCRIPT.match(text, start, end):
            self._at = array.end()
            self._bracketed(end, "[]", ARITHMETIC)
        while self._at < end and (mark := text[self._at]) not in " \t\n;&|()<>":
            if mark == "'":
                self._at += 1
                self._verbatim(self._next("'", end), _SINGLE)
                self._at += 1
            elif mark == '"':
                self._at += 1
                while self._at < end and text[self._at] != '"':
                    self._piece(end, _DOUBLE)
                self._at += 1
            elif text.startswith("$'", self._at):
                self._at += 2
                self._verbatim(self._unescaped("'", end), _LITERAL, "in $'...'")
                self._at += 1
            else:
                self._piece(end, _BARE)
        return _Word(text[start : self._at].translate(_UNQUOTE), range(first, len(self.edits)))

    def _piece(self, end: int, form: str) -> None:
        """One character, escape, placeholder or expansion, in a place where $ has its meaning."""
        text, at = self._text, self._at
        mark = text[at]
        if mark == "{" and self._placeholder(at, end, form):
            return
        if mark in "$\\" and self._placeholder(at + 1, end, form):
            # Left as it is, the character would act on the reference.
            self.edits.append(Edit(at, at + 1, "" if (mark, form) == ("\\", _BARE) else "\\" + mark))
        elif mark == "\\" or text.startswith("$$", at):
            self._at += 2
        elif mark == "`" or text.startswith(("$(", "${", "$["), at):
            self._expansion(end)
        else:
            self._at += 1

    def _expansion(self, end: int) -> None:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise InputError(f"the script nests deeper than the limit of {MAX_NESTING} levels")
        text = self._text
        self._at += 1
        if text[self._at - 1] == "`":
            close = self._unescaped("`", end)
            if "\\" in text[self._at : close]:
                self._verbatim(close, _LITERAL, "in backticks that have a backslash (write $(...) instead)")
            else:
                self.commands(close)
            self._at = close + 1
        elif text.startswith(("((", "["), self._at):
            self._bracketed(end, "[]" if text[self._at] == "[" else "()", ARITHMETIC)
        elif text[self._at] == "{":
            self._bracketed(end, "{}", "in ${...}")
        else:
            self._at += 1
            self.commands(end, until_parenthesis=True)
        self._depth -= 1

    def _bracketed(self, end: int, brackets: str, risk: str) -> None:
        depth = 0
        while self._at < end:
            if depth and self._placeholder(self._at, end, _LITERAL, risk):
                continue
            mark = self._text[self._at]
            if mark == "`" or self._text.startswith("$(", self._at):
                first = len(self.edits)
                self._expansion(end)
                self._restrict(range(first, len(self.edits)), risk if risk != ARITHMETIC else "")
                continue
            depth += (mark == brackets[0]) - (mark == brackets[1])
            self._at += 2 if mark == "\\" else 1
            if not depth:
                return

    def _here_document(self, end: int, opening: re.Match[str], risk: str) -> None:
        text, start, first = self._text, self._at, len(self.edits)
        delimiter = opening[2].translate(_UNQUOTE)
        close = start
        while close < end:
            line = text[close : self._next("\n", end, close)]
            if (line.lstrip("\t") if opening[1] else line) == delimiter:
                break
            close += len(line) + 1
        close = min(close, end)
        if delimiter == opening[2]:
            while self._at < close:
                self._piece(close, _DOUBLE)
        else:
            self._verbatim(close, _DOUBLE)
            if len(self.edits) > first:
                # A quoted delimiter would keep the references as they are: quote the text by itself instead.
                if not re.fullmatch(r"\w+", delimiter):
                    raise InputError(
                        "end a here-document that has a placeholder with a plain word, such as EOF"
                    )
                self.edits.append(Edit(*opening.span(2), delimiter))
                self.edits += (Edit(at, at, "\\") for at in range(start, close) if text[at] in "\\$`")
        self._restrict(range(first, len(self.edits)), risk)
        self._at = self._next("\n", end, close) + 1

    def _verbatim(self, end: int, form: str, risk: str = "") -> None:
        for match in PLACEHOLDER.finditer(self._text, self._at, end):
            self._placeholder(match.start(), end, form, risk)
        self._at = end

    def _placeholder(self, at: int, end: int, form: str, risk: str = "") -> bool:
        match = PLACEHOLDER.match(self._text, at, end)
        if not match or match[1] not in self._names:
            return False
        self.edits.append(Edit(at, match.end(), form, match[1], risk))
        self._at = match.end()
        return True

    def _next(self, mark: str, end: int, start: int | None = None) -> int:
        at = self._text.find(mark, self._at if start is None else start, end)
        return end if at < 0 else at

    def _unescaped(self, mark: str, end: int) -> int:
        at = self._at
        while at < end and self._text[at] != mark:
            at += 2 if self._text[at] == "\\" else 1
        return min(at, end)
