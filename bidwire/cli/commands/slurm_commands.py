"""`bidwire slurm-commands`: writes sbatch and the rest into a folder. Each of them starts at `main` here."""

import importlib
import signal
import sys
import textwrap
from typing import NoReturn

import click

from bidwire.cli.display.output import discard_stdout, json_flag, print_result, say
from bidwire.cli.slurm import write_commands
from bidwire.slurm.runtime.refusal import Refusal
from bidwire_shared.errors import BidwireError
from bidwire_shared.text import printable
from bidwire_shared.version import VERSION

# Tools choose their options by it. It is the release whose commands these were compared with.
_SLURM_VERSION = "22.05.8"


@click.command("slurm-commands")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False))
@json_flag
def slurm_commands(folder: str, as_json: bool) -> None:
    """Write sbatch, srun, squeue, sacct, scancel, sinfo and scontrol into DIR.

    With DIR on the PATH, you and your tools can use Bidwire as you would Slurm.

    \b
    Example:
      bidwire slurm-commands ~/slurm-bin && export PATH=~/slurm-bin:$PATH
    """
    paths = [str(path) for path in write_commands(folder)]
    print_result(as_json, paths, *paths)
    if not as_json:
        say(f'to use them: export PATH="{paths[0].rpartition("/")[0]}:$PATH"')


def main() -> NoReturn:
    """The first argument is the command's name. As in Slurm, any error gives the exit code 1."""
    name, *arguments = sys.argv[1:]
    try:
        sys.exit(_run(name, arguments))
    except BrokenPipeError:
        discard_stdout()
        sys.exit(128 + signal.SIGPIPE)
    except (Refusal, BidwireError, OSError) as error:
        sys.exit(f"{name}: error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run(name: str, arguments: list[str]) -> int:
    command = importlib.import_module(f"bidwire.cli.slurm.{name}")
    if arguments[:1] in (["-V"], ["--version"]):
        print(f"slurm {_SLURM_VERSION} (Bidwire {VERSION})")
        return 0
    if arguments[:1] in (["--help"], ["--usage"]) or (
        arguments == ["-h"] and name not in ("squeue", "sinfo")
    ):
        known = textwrap.fill(
            " ".join(f"--{option}" for option in sorted(command.GRAMMAR.takes)), 100, break_on_hyphens=False
        )
        print(
            f"Usage: {command.USAGE}\n\nThis is Bidwire's {name}. It knows these of Slurm's options:\n{known}"
        )
        return 0
    if name != "srun":
        return int(command.main(arguments))
    from bidwire.cli.commands.run import run_job
    from bidwire.cli.following import Manner

    return run_job(command.script_job(arguments), False, (None, None, None), Manner())
