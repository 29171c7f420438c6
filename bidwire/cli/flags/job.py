"""The arguments that describe a job, shared by `run` and `submit`."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click

from bidwire.cli.display.output import say
from bidwire.cli.flags import Decorator, combined
from bidwire.jobfile.fields import FIELDS, Field, Section, Settings, add_field
from bidwire.jobfile.formats import PARSERS
from bidwire.jobfile.job import job_from_settings, load_job
from bidwire.jobfile.variables import Verbatim
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import STDIN
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import quoted


class _TrailingCommand(click.Argument):
    """Takes every word from its first on, so that in `run ls --count` the flag is for ls."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        parser.allow_interspersed_args = False
        super().add_to_parser(parser, ctx)

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        words = super().type_cast_value(ctx, value)
        ours = {flag for option in ctx.command.params for flag in option.opts if flag.startswith("--")}
        late = next((word for word in words or () if word.partition("=")[0] in ours), None)
        if late and "--" not in sys.argv[: -len(words)] and not ctx.resilient_parsing:
            _warn(
                f"{late.partition('=')[0]} comes after the command's first word, so it goes to the command:"
                " put it first if it is for Bidwire, or put -- before the command"
            )
        return words


def job_from_flags(params: dict[str, Any]) -> JobSpec:
    """The checked job. Flags override the file. Parameters that `job_flags` did not add are ignored."""
    words: tuple[str, ...] = params["command"]
    shell = params.get("shell")
    if shell and not words:
        raise InputError("--shell needs a command after it; in a file, write the command as one string")
    # With these, the word is a script, or may be an argument for an image or a module.
    is_program = not any(map(params.get, ("shell", "file", "image", "module")))
    if is_program and len(words) == 1 and _is_job_file(words[0]):
        raise InputError(f"{quoted(words[0])} is not a program: to run it as a job file, put -f before it")
    if params.get("file") == params.get("each_line") == STDIN:
        raise InputError("-f and --each-line cannot both read standard input: put one of them in a file")
    if shell and words[1:] and (spaced := next(filter(_has_lost_quotes, words), None)):
        _warn(
            f"--shell joins the words, so the shell splits {quoted(spaced)}: quote the whole command as one"
        )
    given = params | {
        "command": " ".join(words) if shell else words,
        "env": dict(map(_variable, params.get("env") or ())) or None,
    }
    settings = _settings_of(FIELDS, given)
    if params.get("file") is not None:
        return load_job(params["file"], settings, _warn)
    if not words and not {"image", "module"} & settings.keys():
        raise InputError("there is no command to run: give one after --, or a job file with -f")
    return job_from_settings(settings, _warn)


def _last_one(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(set(values)) > 1 and not context.resilient_parsing:
        _warn(f"{flag.opts[-1]} takes one value, so only the last counts: {quoted(values[-1])}")
    return values[-1] if values else None


def _warn(warning: str) -> None:
    say(f"warning: {warning}")


def _flag_name(key: str, field: Field) -> str:
    return "--" + (field.flag or key).replace("_", "-")


def _flags_of(fields: Mapping[str, Field | Section]) -> Iterator[Decorator]:
    for key, field in fields.items():
        if isinstance(field, Section):
            yield from _flags_of(field.fields)
        elif key == "command":
            yield click.argument(
                key, cls=_TrailingCommand, nargs=-1, type=click.UNPROCESSED, metavar=field.metavar
            )
        else:
            help_text = field.help + (" Repeatable." if field.repeatable else "")
            yield click.option(
                _flag_name(key, field),
                key,
                metavar=field.metavar,
                help=help_text,
                multiple=True,
                callback=None if field.repeatable else _last_one,
            )


# `file`, `shell` and a parameter for each field of a job. Pass them all to `job_from_flags`.
job_flags = combined(
    click.option(
        "-f",
        "--file",
        metavar="FILE",
        multiple=True,
        callback=_last_one,
        help="A job file: Bidwire's, Bacalhau's or Kubernetes'; - is stdin.",
    ),
    click.option("--shell", is_flag=True, help="Run the command through sh -c."),
    *_flags_of(FIELDS),
)


def _settings_of(fields: Mapping[str, Field | Section], given: dict[str, Any]) -> Settings:
    settings: Settings = {}
    for key, field in fields.items():
        if isinstance(field, Section):
            if section := _settings_of(field.fields, given):
                settings[field.target] = section
        elif given.get(key) not in (None, ()):
            add_field(settings, field, given[key], _flag_name(key, field), "")
    return settings


def _variable(typed: str) -> tuple[str, str]:
    name, equals, value = typed.partition("=")
    if equals:
        return name, value
    if name not in os.environ:
        raise InputError(f"--env: {quoted(name)} is not set here: export it, or write NAME=VALUE")
    return name, Verbatim(os.environ[name])


def _has_lost_quotes(word: str) -> bool:
    return len(word.split()) > 1 and not word.startswith(("'", '"'))


def _is_job_file(word: str) -> bool:
    is_one_name = " " not in word or os.path.isfile(word)
    return os.path.splitext(word)[1].lower() in PARSERS and is_one_name and not os.access(word, os.X_OK)
