"""sacct: lists jobs that have ended too, for as long as the cluster keeps them. Steps have no rows."""

import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from bidwire.cli.slurm.fields import FIELDS
from bidwire.cli.slurm.rows import Row, listed_rows, named_rows, states_named
from bidwire.cli.slurm.session import listed, owners, show, with_client
from bidwire.client.async_client import AsyncClient
from bidwire.slurm.runtime.arguments import Grammar, Option, by_name
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.units import moment
from bidwire_shared.protocol.views import JobSummary
from bidwire_shared.text import printable

USAGE = "sacct [OPTIONS]"
GRAMMAR = Grammar("""
    -X,allocations -L,allclusters -a,allusers array -b,brief -M,clusters= delimiter= -E,endtime= -o,format=
    fields= -j,jobs= local name= noconvert -n,noheader -p,parsable -P,parsable2 -r,partition= -S,starttime=
    -s,state= -u,user= uid=
""")
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_TEN_WIDE = """
    JobName Partition Account AllocCPUS NCPUS AllocNodes State Elapsed ElapsedRaw Timelimit ReqMem AllocTRES
    ReqTRES CPUTime CPUTimeRAW Cluster QOS Priority MaxRSS TotalCPU
"""
# These are empty in a job's own row in Slurm too.
_OF_STEPS = ["MaxVMSize", "AveRSS", "AveCPU"]
# Each field with its usual width, which is negative for one that stands to the left.
_WIDTHS = {
    **dict.fromkeys(("JobID", "JobIDRaw"), -12),
    **dict.fromkeys(("Submit", "Eligible", "Start", "End"), 19),
    **dict.fromkeys(("ExitCode", "NNodes", "NTasks", "ReqCPUS", "ReqNodes", "Restarts"), 8),
    **dict.fromkeys(("WorkDir", "StdOut", "StdErr"), 20),
    "NodeList": 15,
    "Reason": 22,
    "User": 9,
    "DerivedExitCode": 15,
    **dict.fromkeys(_TEN_WIDE.split() + _OF_STEPS, 10),
}
_SAME_AS = {
    "AllocCPUS": "NCPUS",
    "ReqCPUS": "NCPUS",
    "AllocNodes": "NNodes",
    "ReqNodes": "NNodes",
    "Eligible": "Submit",
    "DerivedExitCode": "ExitCode",
}


class _Field(NamedTuple):
    name: str
    width: int

    def text(self, row: Row) -> str:
        value = FIELDS.get(_SAME_AS.get(self.name, self.name), lambda _: "")(row)
        if self.name == "State" and value == "COMPLETING":
            return "RUNNING"
        return printable(str(value)) or ("None assigned" if self.name == "NodeList" else "")


def main(arguments: list[str]) -> int:
    given, others = GRAMMAR.read_argv(arguments, anywhere=True)
    if others:
        raise Refusal(f"{others[0]!r} is not an option: name jobs with -j")
    options = by_name(given)
    usual = "JobID,State,ExitCode" if "brief" in options else os.environ.get("SACCT_FORMAT", _USUAL)
    fields = [_field(text.strip()) for text in listed(given, "format", "fields") or usual.split(",")]
    table = [
        [field.text(row) for field in fields] for row in with_client(lambda client: _rows(client, given))
    ]
    header = [[field.name for field in fields]] * ("noheader" not in options)
    if "parsable" in options or "parsable2" in options:
        between = options["delimiter"].value if "delimiter" in options else "|"
        show(between.join(cells) + between * ("parsable" in options) for cells in header + table)
    else:
        show(_aligned(fields, header, table))
    return 0


def _field(text: str) -> _Field:
    found = re.fullmatch(r"(\w+)(?:%(-?[0-9]{1,4}))?", text)
    names = [name for name in _WIDTHS if found and name.lower().startswith(found[1].lower())]
    if not (found and names):
        raise Refusal(f"the field {text} is not supported: choose from {', '.join(sorted(_WIDTHS))}")
    name = next((name for name in names if name.lower() == found[1].lower()), min(names))
    return _Field(name, int(found[2] or 0) or _WIDTHS[name])


def _aligned(fields: list[_Field], header: list[list[str]], table: list[list[str]]) -> Iterator[str]:
    widths = [
        # An id is never cut.
        max([abs(field.width), *(len(cells[at]) for cells in table if field.name.startswith("JobID"))])
        for at, field in enumerate(fields)
    ]
    for cells in header + [["-" * width for width in widths]] * len(header) + table:
        fitted = (
            text if len(text) <= width else f"{text[: width - 1]}+"
            for text, width in zip(cells, widths, strict=True)
        )
        yield "".join(
            (text.ljust(width) if field.width < 0 else text.rjust(width)) + " "
            for text, width, field in zip(fitted, widths, fields, strict=True)
        )


async def _rows(client: AsyncClient, given: list[Option]) -> list[Row]:
    options, ids, names = by_name(given), listed(given, "jobs"), listed(given, "name")
    states, partitions = states_named(listed(given, "state")), listed(given, "partition")
    users = owners(client, listed(given, "user", "uid"))
    if not (users or ids or "allusers" in options):
        users = {client.identity}
    start, end = (
        moment(options[name], looks_back=True).astimezone() if name in options else None
        for name in ("starttime", "endtime")
    )
    if not (start or ids):
        start = datetime.now(UTC).astimezone().replace(hour=0, minute=0, second=0, microsecond=0)

    def is_in_time(job: JobSummary) -> bool:
        # The head's clock may be ahead of this one, so `now` leaves nothing out.
        is_late = end and job.submitted_at > end and options["endtime"].value.lower() != "now"
        return not (is_late or (start and job.ended_at and job.ended_at < start))

    # A row for several elements has the raw id of only one.
    apart = "array" in options or "jobidraw" in ",".join(listed(given, "format", "fields")).lower()
    if ids:
        rows = (await named_rows(client, ids, apart))[0]
    else:
        rows = await listed_rows(client, apart, users, names, is_wanted=is_in_time)
    filters = {"User": users, "JobName": names, "State": states, "Partition": partitions}
    return [
        row
        for row in rows
        if is_in_time(row.job)
        and all(FIELDS[field](row) in wanted for field, wanted in filters.items() if wanted)
    ]
