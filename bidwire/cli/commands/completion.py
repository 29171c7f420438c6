"""`bidwire completion`: prints a shell's completion script."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    Tab then completes commands, flags, files, and the names of jobs, nodes and pools.

    \b
    Examples:
      bidwire completion bash > ~/.bidwire.bash; echo '. ~/.bidwire.bash' >> ~/.bashrc
      bidwire completion zsh > ~/.bidwire.zsh; echo '. ~/.bidwire.zsh' >> ~/.zshrc
      bidwire completion fish > ~/.config/fish/completions/bidwire.fish
    """
    click.echo(_SHELLS[shell](ctx.find_root().command, {}, "bidwire", "_BIDWIRE_COMPLETE").source())
