"""`bidwire schema`: prints the JSON Schema of job files."""

import json

import click

from bidwire.cli.display.output import json_flag, print_lines
from bidwire.jobfile.schema import job_schema


@click.command()
@json_flag
def schema(as_json: bool) -> None:
    """Print the JSON Schema of job files, with which an editor completes and checks them.

    \b
    Example:
      bidwire schema > job.schema.json
    """
    print_lines(*json.dumps(job_schema(), indent=None if as_json else 2).split("\n"))
