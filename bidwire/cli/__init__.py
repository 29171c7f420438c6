"""The `bidwire` command: imports only the subcommand that runs, and turns errors into exit codes."""

import contextlib
import importlib
import itertools
import signal
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import click

from bidwire.cli.help import note_brevity, unknown_flag, write_groups
from bidwire_shared.errors import BidwireError, InputError
from bidwire_shared.version import VERSION

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

BAD_INPUT = 2
COULD_NOT = 125

# Each is the click command NAME in commands/NAME.py. The summaries spare `--help` importing them all.
GROUPS = {
    "Start with these": {
        "run": "Run a job, stream its output and exit with its code.",
        "submit": "Queue a job and print its id.",
        "jobs": "List the newest jobs.",
        "logs": "Print a job's output.",
        "cancel": "Stop jobs, or some of their tasks.",
    },
    "Follow a job": {
        "status": "Show a job, its tasks and their attempts.",
        "why": "Explain why a job waits, or runs where it does.",
        "wait": "Wait until jobs have ended.",
        "get": "Fetch a job's result files.",
    },
    "Change a job": {
        "update": "Give a job more time, or change it while it waits.",
        "retry": "Run a job's failed and cancelled tasks again.",
        "rerun": "Submit a past job again, with the changes that you name.",
        "scale": "Change how many tasks a service keeps running.",
        "share": "Let every client read a job.",
        "rm": "Delete ended jobs, with their logs and files.",
    },
    "Work inside a task": {
        "shell": "Open a shell on a node.",
        "attach": "Return to a shell, or to a job's terminal.",
        "exec": "Run a command inside a running task.",
        "forward": "Serve a running task's port on this machine.",
        "cp": "Copy a file or a folder from a running task.",
    },
    "See the cluster": {
        "web": "Open the dashboard in a browser.",
        "top": "Watch the nodes, the queue and the bids, live.",
        "nodes": "List the nodes and the use of their GPUs.",
        "users": "List each owner's share, holdings and queue.",
        "usage": "Report the hours of each owner, or of autoscaled pools.",
        "storage": "Show who and what holds the store.",
        "pools": "List the pools, their weights and their autoscaling.",
        "bids": "Show asks, bids, declines and awards.",
    },
    "Set up your own side": {
        "join": "Use the cluster that a token invites you to.",
        "secret": "Store, list or remove your secrets.",
        "slurm-commands": "Write sbatch, squeue and the rest into a folder.",
        "completion": "Print a shell's completion script.",
        "schema": "Print the JSON Schema of job files.",
    },
    "Set up a cluster": {
        "up": "Start a cluster on this machine.",
        "down": "Stop the cluster that `up` started.",
        "invite": "Print a token that lets a node or a client join.",
        "node": "Run a node on this machine, in the foreground.",
        "install-service": "Make `up` or `node` survive a reboot.",
        "requester": "Run only the scheduler, on a NATS server of your own.",
    },
    "Look after a cluster": {
        "doctor": "Check the cluster, and name each fix.",
        "drain": "Stop giving a node new tasks.",
        "resume": "Give a drained node tasks again.",
        "label": "Set or remove a node's labels.",
        "forget": "Remove a dead node from the cluster.",
        "renew": "Replace a token, or your own credentials.",
        "revoke": "Cut off a node or a client.",
        "audit": "Show who changed what.",
        "restart": "Restart this machine's daemons, under running tasks.",
        "backup": "Write a running cluster to one file.",
        "restore": "Bring a cluster back from a backup.",
    },
    "Try things out": {
        "demo": "Take a short, live tour on a temporary cluster.",
        "simulate": "Compare placement policies on a trace.",
        "plan": "Find how many machines of each kind to buy.",
    },
}
COMMANDS = {name: summary for group in GROUPS.values() for name, summary in group.items()}
# What people type who know other tools.
_SYNONYMS = {
    **dict.fromkeys(("ls", "list", "ps", "queue", "squeue"), "jobs"),
    **dict.fromkeys(("kill", "stop", "scancel"), "cancel"),
    **dict.fromkeys(("delete", "remove"), "rm"),
    **dict.fromkeys(("df", "du"), "storage"),
    **dict.fromkeys(("describe", "inspect", "show"), "status"),
    **dict.fromkeys(("download", "fetch"), "get"),
    "sbatch": "submit",
    "srun": "run",
    "sinfo": "nodes",
    "salloc": "shell",
    "port-forward": "forward",
    **dict.fromkeys(("dashboard", "ui"), "web"),
    "start": "up",
    "sacct": "usage",
    "login": "join",
    "help": "--help",
    "version": "--version",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"bidwire.cli.commands.{name}"), name)
        if ctx.resilient_parsing:
            from bidwire.cli.suggestions import add_suggestions

            add_suggestions(command)
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        names = [CompletionItem(n, help=about) for n, about in COMMANDS.items() if n.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            import difflib

            close = difflib.get_close_matches(args[0].lower(), [*COMMANDS, *_SYNONYMS], 1)
            likely = "".join(f" Did you mean {_SYNONYMS.get(name, name)!r}?" for name in close)
            ctx.fail(f"No such command {args[0]!r}.{likely}")
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        note_brevity(ctx, args)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {heading: {row[0]: row for row in group.items()} for heading, group in GROUPS.items()}
        write_groups(ctx, formatter, rows)
        formatter.write_paragraph()
        formatter.write_text("`bidwire COMMAND -h` has examples, and `bidwire --version` the version.")

    def invoke(self, ctx: click.Context) -> Any:
        try:
            super().invoke(ctx)
        except BrokenPipeError:
            from bidwire.cli.display.output import discard_stdout

            discard_stdout()
            ctx.exit(128 + signal.SIGPIPE)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="bidwire", message="%(prog)s %(version)s")
def cli() -> None:
    """Run jobs on your lab's machines, and share them fairly.

    \b
    Examples:
      bidwire run -- echo hello     # needs no cluster
      bidwire up --detach           # start one, or: bidwire join TOKEN
      bidwire submit --gpu 1 --upload . -- python train.py
    """


def main() -> NoReturn:
    if None in (sys.stdin, sys.stdout, sys.stderr):
        from bidwire_shared.runtime.daemon_log import fill_standard_streams

        fill_standard_streams()
    try:
        sys.exit(cli.main(prog_name="bidwire", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(BAD_INPUT)
    except click.ClickException as error:
        ctx = error.ctx if isinstance(error, click.UsageError) else None
        hint = f" (see `{ctx.command_path} --help`)" if ctx else ""
        message = error.format_message()
        if isinstance(error, click.NoSuchOption) and ctx:
            message = unknown_flag(ctx, error.option_name)
        _fail(InputError(message + hint, "usage"))
    except BidwireError as error:
        _fail(error)
    except OSError as error:
        _fail(BidwireError(str(error), "system"))
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)


def _wants_json(args: list[str]) -> bool:
    """The arguments may be what failed to parse, so look at them as they were typed."""
    if "--json" not in itertools.takewhile("--".__ne__, args):
        return False
    # Even without `--`, one that follows the first word of a job's command is that command's.
    if args[0] in ("run", "submit") and (command := cli.get_command(click.Context(cli), args[0])):
        with contextlib.suppress(click.UsageError):
            flags, _, _ = command.make_parser(click.Context(command, **command.context_settings)).parse_args(
                args[1:]
            )
            return flags.get("as_json") is True
    return True


def _fail(error: BidwireError) -> NoReturn:
    from bidwire.cli.display.output import print_json, say

    if _wants_json(sys.argv[1:]):
        message = error.message.encode(errors="backslashreplace").decode()
        print_json({"error": {"code": error.code, "message": message}})
    else:
        first, *rest = error.message.split("\n")
        say(f"error: {first}", *rest)
    sys.exit(BAD_INPUT if isinstance(error, InputError) else COULD_NOT)
