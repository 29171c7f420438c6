"""`bidwire secret`: stores, lists and removes the caller's secrets."""

import sys

import click

from bidwire.cli.display.output import print_json, print_result, print_table, say
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.job_check import check_secret_name
from bidwire_shared.model.secrets import MAX_SECRETS_BYTES


@click.group()
def secret() -> None:
    """Store a token for your jobs, out of job files, `status` and logs.

    \b
    Example:
      bidwire secret set HF_TOKEN < token.txt
      bidwire run --secret HF_TOKEN -- python train.py
    """


@secret.command("set", context_settings={"allow_extra_args": True})
@click.argument("name")
@client_command
async def set_secret(client: AsyncClient, name: str, as_json: bool) -> None:
    """Store a secret, or replace it. Its value is read from standard input, or asked for.

    \b
    Example:
      bidwire secret set HF_TOKEN < token.txt
    """
    # Click's own message for a further argument would show it.
    if "=" in name or click.get_current_context().args:
        raise click.UsageError("give only the name: the value comes on standard input, out of your history")
    check_secret_name(name)
    await client.secret_set(name, _read_value(name))
    print_result(as_json, {"name": name}, f"{name} is stored: a job gets it with --secret {name}")


def _read_value(name: str) -> str:
    if sys.stdin.isatty():
        return str(click.prompt(name, hide_input=True, err=True))
    text = sys.stdin.buffer.read(MAX_SECRETS_BYTES + 8).decode("utf-8-sig", "surrogateescape")
    # `echo` and editors end a token with a line break. A key of several lines needs its last one.
    line = text.rstrip("\r\n")
    return text if "\n" in line else line


@secret.command("list")
@client_command
async def list_secrets(client: AsyncClient, as_json: bool) -> None:
    """List the names of your secrets. Nothing shows their values.

    \b
    Example:
      bidwire secret list
    """
    found = await client.secret_list()
    if as_json:
        print_json(found)
    else:
        print_table(["NAME", "SET"], ([each.name, each.set_at] for each in found))
    if unusable := ", ".join(each.name for each in found if not each.usable):
        say(f"the requester lacks the key to {unusable}: see its secrets_key, or set them anew")


@secret.command("rm")
@click.argument("name")
@client_command
async def remove_secret(client: AsyncClient, name: str, as_json: bool) -> None:
    """Remove a secret. Running tasks keep it, and those that start later and need it fail.

    \b
    Example:
      bidwire secret rm HF_TOKEN
    """
    await client.secret_rm(name)
    print_result(as_json, {"name": name}, f"{name} is removed")
