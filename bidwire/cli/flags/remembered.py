"""Lays the flags that `up` or `node` is given over those that it had last time."""

import os
import re
import shlex

import click
from click.core import ParameterSource

from bidwire.cli.display.output import say
from bidwire.cli.flags import combined
from bidwire.up.last_flags import VERSION, Flags, LastFlags
from bidwire_shared.errors import InputError
from bidwire_shared.runtime.daemon_log import configure_logging, flush_logs, log
from bidwire_shared.transport.address import Address

# These are about one start. The token of --join is kept in a file of its own.
_NOT_REMEMBERED = {"--detach", "--join", "--reset", "--unset", "--managed", "--lasting"}
_PATHS = {"--config", "--credentials", "--state-dir", "--shared-path", "--allow-path"}
# The variables that click does not read for their flags.
_VARIABLES = {"--url": "BIDWIRE_URL", "--credentials": "BIDWIRE_CREDENTIALS", "--prefix": "BIDWIRE_PREFIX"}
# A quoted string, or else a plain word of a command.
_COMMAND_PART = re.compile(r"""'[^']*'|"[^"]*"|(?<!\S)[\w.][\w./+-]*(?!\S)""")
_VOLUME_FOLDER = re.compile(r"(?<==)\s*[^:\s][^:]*")

reset_flags = combined(
    click.option("--reset", is_flag=True, help="Forget the flags of last time."),
    click.option(
        "--unset", metavar="FLAG", multiple=True, help="Forget one of them: --unset label. Repeatable."
    ),
)


class MergedFlags:
    """A flag comes from the command line, else a variable that has changed, else `last`, else a variable."""

    def __init__(self, context: click.Context, last: LastFlags) -> None:
        self._context = context
        self.typed = _given_flags(context, ParameterSource.COMMANDLINE)
        self._variables = _given_flags(_parse(context, {}), ParameterSource.ENVIRONMENT) | {
            flag: [value]
            for flag, name in _VARIABLES.items()
            if flag in _options(context) and (value := os.environ.get(name))
        }
        changed = {flag for flag, values in self._variables.items() if last.variables.get(flag) != values}
        dropped = {*self.typed, *changed, *map(self._flag_named, context.params["unset"])}
        self.remembered = {flag: values for flag, values in last.flags.items() if flag not in dropped}
        for flag, values in self.remembered.items():
            if flag in _PATHS and not all(one.startswith(("/", "~")) for one in values if one.strip()):
                raise InputError(
                    f"last time had {shlex.join(_as_arguments({flag: values}))}, and its folder was not"
                    f" recorded: give {flag} again, or use --unset {flag[2:]}"
                )
        self.flags = {
            flag: [_absolute(flag, value) for value in values]
            for flag, values in (self._variables | self.typed).items()
        } | self.remembered
        self.parameters = _parse(context, self.flags).params

    def record(self, more: Flags | None = None) -> LastFlags:
        return LastFlags(VERSION, dict(sorted((self.flags | (more or {})).items())), self._variables)

    def announce(self, as_json: bool) -> None:
        shown = {
            flag: [str(Address(value)) for value in values] if flag == "--url" else values
            for flag, values in self.remembered.items()
            if values != self._variables.get(flag)
        }
        if not shown:
            return
        line = f"using the remembered flags {shlex.join(_as_arguments(shown))} (--reset forgets them)"
        if as_json:
            configure_logging("json")
            log.info(line)
            flush_logs()
        else:
            say(line)

    def _flag_named(self, typed: str) -> str:
        flag = f"--{typed.strip().lstrip('-').lower().replace('_', '-')}"
        if flag not in (known := _options(self._context)):
            raise InputError(
                f"--unset {typed!r} names no flag: choose from {', '.join(one[2:] for one in known)}"
            )
        return flag


def _given_flags(context: click.Context, source: ParameterSource) -> Flags:
    flags: Flags = {}
    for flag, name in _options(context).items():
        if context.get_parameter_source(name) == source:
            value = context.params[name]
            values = value if isinstance(value, tuple) else [] if value is True else [value]
            flags[flag] = list(map(str, values))
    return flags


def _as_arguments(flags: Flags) -> list[str]:
    return [word for flag, values in flags.items() for word in [f"{flag}={one}" for one in values] or [flag]]


def _options(context: click.Context) -> dict[str, str]:
    """Each flag that is remembered, with its parameter's name."""
    return {
        one.opts[0]: str(one.name) for one in context.command.params if one.opts[0] not in _NOT_REMEMBERED
    }


def _parse(context: click.Context, flags: Flags) -> click.Context:
    return context.command.make_context(context.info_name, _as_arguments(flags), context.parent)


def _absolute(flag: str, value: str) -> str:
    """The value as it means the same in any working folder."""
    if flag == "--bid-hook":
        return _COMMAND_PART.sub(_absolute_word, value)
    if flag == "--volume":
        return _VOLUME_FOLDER.sub(
            lambda found: os.path.abspath(os.path.expanduser(found[0].strip())), value, 1
        )
    is_path = flag in _PATHS or (flag == "--container-runtime" and "/" in value)
    # What was given for credentials may be the secret itself, which is refused later without being shown.
    if not (is_path and value.strip()) or (flag == "--credentials" and not os.path.exists(value)):
        return value
    return os.path.abspath(os.path.expanduser(value))


def _absolute_word(match: re.Match[str]) -> str:
    word = match[0]
    is_from_path = match.start() == 0 and "/" not in word
    return shlex.quote(os.path.abspath(word)) if os.path.isfile(word) and not is_from_path else word
