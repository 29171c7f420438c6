"""The flags that `up` shares with the daemons that it starts."""

from pathlib import Path

import click

from bidwire.cli.flags import combined

log_format_flag = click.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    show_default=True,
    help="Log as text for people, or as JSON lines.",
)
requester_flags = combined(
    click.option(
        "--config", type=click.Path(path_type=Path), metavar="FILE", help="The requester's settings, in TOML."
    ),
    click.option(
        "--metrics-port",
        type=click.IntRange(1, 65535),
        metavar="N",
        help="Serve the requester's Prometheus metrics on this port. Default: none.",
    ),
    click.option(
        "--metrics-host",
        default="127.0.0.1",
        show_default=True,
        metavar="HOST",
        help="The address for --metrics-port. Metrics ask for no credentials.",
    ),
    log_format_flag,
)
