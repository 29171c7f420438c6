"""Lays out help in groups, with what a newcomer needs first, and answers a flag that does not exist."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import click

Row = tuple[str, str]

_BRIEF = "bidwire.brief_help"
# What people type who know other tools, where the spelling would not lead to our flag.
_OTHER_FLAGS = {
    "--array": "--count",
    "--cpus-per-task": "--cpu",
    "--gres": "--gpu",
    "--job-name": "--name",
    "--label": "--select",
    "--mem": "--memory",
    "--nodelist": "--select",
    "--partition": "--pools",
    "--time": "--timeout",
}
_WITHOUT_DETACH = {
    "run": "`bidwire submit` takes the same flags, and returns at once.",
    "node": "A node runs in the foreground. Once it has joined, `bidwire install-service` hands it to"
    " systemd.",
}


class GroupedCommand(click.Command):
    """`groups` has each heading's flags. `-h` explains the first group, and only names the others' flags."""

    groups: ClassVar[Mapping[str, str]] = {}

    def get_help_option_names(self, ctx: click.Context) -> list[str]:
        return ["-h", "--help"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        note_brevity(ctx, args)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {
            next(flag for flag in option.opts if flag.startswith("--")): row
            for option in self.get_params(ctx)
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx))
        }
        sections = {
            heading: {flag: rows.pop(flag) for flag in flags.split() if flag in rows}
            for heading, flags in self.groups.items()
        }
        write_groups(ctx, formatter, sections | {"Other flags": rows})


def note_brevity(ctx: click.Context, args: Sequence[str]) -> None:
    ctx.meta[_BRIEF] = "--help" not in args


def write_groups(
    ctx: click.Context, formatter: click.HelpFormatter, groups: Mapping[str, Mapping[str, Row]]
) -> None:
    """Each group has its rows by their names."""
    filled = [(heading, rows) for heading, rows in groups.items() if rows]
    explained = 1 if ctx.meta.get(_BRIEF) else len(filled)
    for heading, rows in filled[:explained]:
        with formatter.section(heading):
            formatter.write_dl(list(rows.values()), col_max=24)
    if named := filled[explained:]:
        with formatter.section(f"The rest, which `{ctx.command_path} --help` explains"):
            # Click would break a line at a hyphen within a name, and it leaves this other one alone.
            start = len(formatter.buffer)
            formatter.write_dl([(heading, " ".join(rows).replace("-", "\u2011")) for heading, rows in named])
            formatter.buffer[start:] = [text.replace("\u2011", "-") for text in formatter.buffer[start:]]


def unknown_flag(ctx: click.Context, typed: str) -> str:
    """One suggestion, where click would give three."""
    import difflib

    if ctx.parent is None:
        return f"No such option {typed!r}. Flags go after the command."
    if typed in ("--detach", "-d") and ctx.info_name in _WITHOUT_DETACH:
        return f"No such option {typed!r}. {_WITHOUT_DETACH[ctx.info_name]}"
    known = [
        flag
        for option in ctx.command.get_params(ctx)
        if isinstance(option, click.Option) and not option.hidden
        for flag in option.opts + option.secondary_opts
        if flag.startswith("--")
    ]
    meant = _OTHER_FLAGS.get(typed)
    close = [meant] if meant in known else difflib.get_close_matches(typed, known, 1, cutoff=0.7)
    return f"No such option {typed!r}." + "".join(f" Did you mean {flag!r}?" for flag in close)
