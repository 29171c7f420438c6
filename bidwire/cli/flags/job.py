"""The arguments that describe a job, for `run` and `submit`, and that change one."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from bidwire.cli.display.output import say
from bidwire.cli.flags import Decorator, combined
from bidwire.cli.flags.cluster import CLUSTER_GROUP
from bidwire.cli.help import GroupedCommand
from bidwire.jobfile.changes import UPDATABLE
from bidwire.jobfile.fields import FIELDS, RESOURCES, Field, Section, Settings, add_field
from bidwire.jobfile.formats import PARSERS
from bidwire.jobfile.job import job_from_settings, load_job
from bidwire.jobfile.variables import Verbatim
from bidwire.slurm.detect import script_job
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import STDIN
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import quoted

if TYPE_CHECKING:
    from bidwire.slurm.script_job import ScriptJob

_RERUN = "`bidwire rerun` submits the job again with that change"
_FLAT_FIELDS = {
    key: field
    for name, each in FIELDS.items()
    for key, field in (each.fields.items() if isinstance(each, Section) else [(name, each)])
    if isinstance(field, Field)
}
_SHORT_FLAGS = {"stdin": ["-i"], "tty": ["-t"]}
_JOB_GROUPS = {
    "What it runs": "--file --shell --requirements --env --secret --workdir --image --entrypoint --module"
    " --engine",
    "What it needs": "--cpu --memory --gpu --gpu-memory --gpu-model --disk --volume --nodes --only-rank-0",
    "Files": "--input --mount --publish --checkpoint-every",
    "Many tasks": "--count --matrix --each-line --max-running --type --verify",
    "When": "--priority --after --after-any --at --cron --queue-timeout",
    "Where": "--select --pools --placement --min-version",
    "How it ends": "--timeout --retries --notify --preemptible --kill-grace --stop-signal --requeue-on"
    " --on-lost --idle-timeout",
    "Terminal": "--stdin --tty --tag-lines",
    **CLUSTER_GROUP,
}


class JobCommand(GroupedCommand):
    groups = {"Start with these": "--gpu --upload --output --checkpoint --name", **_JOB_GROUPS}


class ShellCommand(GroupedCommand):
    groups = {
        "Start with these": "--gpu --upload --image --idle-timeout --name",
        **_JOB_GROUPS,
        "Files": f"--output --checkpoint {_JOB_GROUPS['Files']}",
    }


class ChangeCommand(GroupedCommand):
    groups = {"Start with these": "--timeout --priority --gpu --memory --select", **_JOB_GROUPS}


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
            warn(
                f"{late.partition('=')[0]} comes after the command's first word, so it goes to the command:"
                " put it first if it is for Bidwire, or put -- before the command"
            )
        return words


def script_from_flags(params: dict[str, Any]) -> "ScriptJob | None":
    """If the command is a Slurm script. Flags override its #SBATCH lines."""
    if params["file"] is not None or params["shell"]:
        return None
    return script_job(params["command"], lambda: settings_from_flags(params), warn)


def job_from_flags(params: dict[str, Any], complete: Callable[[Settings], Settings] = dict) -> JobSpec:
    """The checked job. Flags, and what `complete` adds to them, override the file.

    Parameters that `job_flags` did not add are ignored.
    """
    words: tuple[str, ...] = params["command"]
    # With these, the word is a script, or may be an argument for an image or a module.
    is_program = not any(map(params.get, ("shell", "file", "image", "module")))
    if is_program and len(words) == 1 and _is_job_file(words[0]):
        raise InputError(f"{quoted(words[0])} is not a program: to run it as a job file, put -f before it")
    if params.get("file") == params.get("each_line") == STDIN:
        raise InputError("-f and --each-line cannot both read standard input: put one of them in a file")
    settings = complete(settings_from_flags(params))
    if params.get("file") is not None:
        return load_job(params["file"], settings, warn)
    if not {"command", "image", "module"} & settings.keys():
        raise InputError("there is no command to run: give one after --, or a job file with -f")
    return job_from_settings(settings, warn)


def settings_from_flags(params: dict[str, Any]) -> Settings:
    words: tuple[str, ...] = params["command"]
    shell = params.get("shell")
    if shell and not words:
        raise InputError("--shell needs a command after it; in a file, write the command as one string")
    if shell and words[1:] and (spaced := next(filter(_has_lost_quotes, words), None)):
        warn(f"--shell joins the words, so the shell splits {quoted(spaced)}: quote the whole command as one")
    given = params | {
        "command": " ".join(words) if shell else words,
        "env": dict(map(_variable, params.get("env") or ())) or None,
    }
    return _settings_of(FIELDS, given)


def fields_to_update(params: dict[str, Any]) -> dict[str, Any]:
    """The job-file fields that `update_flags` gave."""
    if params.pop("command"):
        raise InputError(f"it takes one job, and the command cannot change: {_RERUN}")
    given = {key: value for key, value in params.items() if value not in (None, ())}
    if fixed := {key: its for key, its in given.items() if key not in UPDATABLE and key not in RESOURCES}:
        raise InputError(f"a job's {flag_names(fixed)} cannot change: {_RERUN}", "cannot_update")
    # Only so that an error names the flag.
    _settings_of(FIELDS, given)
    return given


def flag_names(given: Mapping[str, object]) -> str:
    names = (
        _negated(key) if its is False else _flag_name(key, _FLAT_FIELDS[key]) for key, its in given.items()
    )
    return ", ".join(names)


def _last_one(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(set(values)) > 1 and not context.resilient_parsing:
        warn(f"{flag.opts[-1]} takes one value, so only the last counts: {quoted(values[-1])}")
    return values[-1] if values else None


def warn(warning: str) -> None:
    say(f"warning: {warning}")


def _flag_name(key: str, field: Field) -> str:
    return "--" + (field.flag or key).replace("_", "-")


def _negated(key: str) -> str:
    return "--no-" + key.replace("_", "-")


def _field_flags(is_change: bool, is_shown: Callable[[str], bool] = lambda _: True) -> Iterator[Decorator]:
    for key, field in _FLAT_FIELDS.items():
        # In a change, a flag that is left out keeps the job's own value.
        about = field.help.partition(" Default: ")[0] if is_change else field.help
        if field.shape == {"type": "boolean"}:
            both = f"{_flag_name(key, field)}/{_negated(key)}"
            names = *_SHORT_FLAGS.get(key, ()), both, key
            yield click.option(*names, default=None, help=about, hidden=not is_shown(key))
        elif key != "command":
            yield click.option(
                _flag_name(key, field),
                key,
                metavar=field.metavar,
                help=about + (" Repeatable." if field.repeatable else ""),
                multiple=True,
                callback=None if field.repeatable else _last_one,
                hidden=not is_shown(key),
            )


def _command(metavar: str, cls: type[click.Argument] = click.Argument) -> Decorator:
    return click.argument("command", cls=cls, nargs=-1, type=click.UNPROCESSED, metavar=metavar)


_shell_flag = click.option("--shell", is_flag=True, help="Run the command through sh -c.")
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
    _shell_flag,
    _command(_FLAT_FIELDS["command"].metavar, _TrailingCommand),
    *_field_flags(is_change=False),
)
# For `settings_from_flags`.
rerun_flags = combined(_shell_flag, _command("[-- COMMAND [ARG]...]"), *_field_flags(is_change=True))
# For `fields_to_update`. What cannot change is taken too, so that its error can say what to do.
update_flags = combined(_command(" "), *_field_flags(True, lambda key: key in UPDATABLE or key in RESOURCES))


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
