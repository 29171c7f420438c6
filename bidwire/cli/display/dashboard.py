"""Lays out one frame of `top`, for a screen of any size."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Column, Table
from rich.text import Text

from bidwire.cli.display.output import STATE_COLOURS, describe_counts, shown_state, time_between
from bidwire.cli.display.snapshot import ORDERS, Snapshot, waiting_first
from bidwire.cli.display.use import describe_idle, is_idle
from bidwire_shared.model.resources import WHOLE_GPU
from bidwire_shared.model.units import format_size, plural
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.node_views import GpuView, NodeView
from bidwire_shared.protocol.views import JobSummary
from bidwire_shared.text import printable

_BID_COLOURS = {"bid": "cyan", "awarded": "green", "declined": "yellow", "no_reply": "yellow", "gap": "red"}
_ASCII = str.maketrans("█▉▊▋▌▍▎▏▇▆▅▄▃▂▁·…", "#####+++####+++.~")
_GAUGE = 8
_LONGEST_MODEL = 8
_LONGEST_JOB = 14


def _by_name(node: NodeView) -> str:
    """Puts gpu-2 before gpu-10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), node.name)


class Dashboard:
    """`first` is the top node shown. With no `order`, nodes go by name if all fit, else busiest first."""

    def __init__(self, order: str | None = None) -> None:
        self.order = order
        self.first = 0
        self.page = 1

    def frame(self, snapshot: Snapshot, console: Console, height: int) -> list[Text]:
        """At most `height` lines, which fit the console's width and its encoding."""
        head = _totals(snapshot, console.width)
        wanted = [max(len(rows), 1) for rows in (snapshot.nodes, snapshot.jobs, snapshot.bids)]
        # Each part has a blank line and a title.
        self.page, job_rows, bid_rows = _share_out(height - len(head) - 2 * len(wanted), wanted)
        nodes, bids = self._nodes(snapshot.nodes, console.width), _bids(snapshot, bid_rows, console.width)
        whole = Group(*head, "", nodes, "", _queue(snapshot, job_rows), "", bids)
        return lines_of(whole, console)[:height]

    def _nodes(self, nodes: list[NodeView], width: int) -> RenderableType:
        if not nodes:
            return _table(["NODE"], [["none has joined: `bidwire node` starts one"]])
        order = self.order or ("name" if len(nodes) <= self.page else "busiest")
        ordered = sorted(nodes, key=lambda node: (node.state == "lost", ORDERS[order](node), _by_name(node)))
        self.first = max(min(self.first, len(nodes) - self.page), 0)
        shown = ordered[self.first : self.first + self.page]
        # Widths come from all nodes, so that columns stay put while the list scrolls.
        longest = min(max(cell_len(printable(node.name)) for node in nodes), width // 5)
        most = max(len(node.gpus) for node in nodes)
        rows: list[list[RenderableType]] = [
            [
                _cut_middle(node.name, longest),
                Text(state := shown_state(node), STATE_COLOURS[state]),
                f"{node.running:,}",
                Text(gauge(node.total.cpu_milli - node.free.cpu_milli, node.total.cpu_milli, _GAUGE), "cyan"),
                Text(
                    gauge(node.total.memory_bytes - node.free.memory_bytes, node.total.memory_bytes, 6),
                    "blue",
                ),
                _GpuGauges(node.gpus, most),
            ]
            for node in shown
        ]
        table = _table(
            ["NODE".ljust(longest), "STATE", "TASKS", "CPU", "MEMORY", "GPUS" if most else ""], rows
        )
        if len(shown) == len(nodes):
            return table
        which = f"{self.first + 1:,}-{self.first + len(shown):,} of {len(nodes):,}"
        return Group(
            table, Text.assemble((which, "bold"), ", by name" if order == "name" else f", {order} first")
        )


def _share_out(rows: int, wanted: list[int]) -> list[int]:
    """Nodes get two rows for each of the others'. What a part does not need goes to the rest."""
    given = [1] * len(wanted)
    while sum(given) < rows and (short := [at for at, most in enumerate(wanted) if given[at] < most]):
        given[min(short, key=lambda at: given[at] / (2 if at == 0 else 1))] += 1
    if 1 < given[0] < wanted[0]:
        given[0] -= 1  # For the line that says which nodes these are.
    return given


def _totals(snapshot: Snapshot, width: int) -> list[Text]:
    states = Counter(map(shown_state, snapshot.nodes))
    not_ready = describe_counts({state: count for state, count in states.items() if state != "ready"})
    tasks = {state: sum(job.counts[state] for job in snapshot.jobs) for state in ("running", "queued")}
    more = "+" if snapshot.more_jobs else ""
    summary = Text.assemble(
        f"{snapshot.time.astimezone():%H:%M:%S}  ",
        (plural(len(snapshot.nodes), "node"), "bold"),
        (f" ({not_ready})" if not_ready else "", "yellow"),
        f"  tasks: {tasks['running']:,}{more} running, {tasks['queued']:,}{more} queued",
    )
    lines, present = [summary], [node for node in snapshot.nodes if node.state != "lost"]
    for title, field, words, colour in (
        ("CPU", "cpu_milli", _amount, "cyan"),
        ("memory", "memory_bytes", format_size, "blue"),
        ("GPU", "gpu_milli", _amount, "green"),
    ):
        if total := sum(getattr(node.total, field) for node in present):
            used = total - sum(getattr(node.free, field) for node in present)
            figures = f" {used / total:4.0%}  {words(used)} of {words(total)}"
            measured = [getattr(node.used, field) for node in present if node.running and node.used]
            if used and (known := [each for each in measured if each is not None]):
                figures += f", {words(sum(known))} in use"
            lines.append(Text.assemble(f"{title:10}", (gauge(used, total, width // 3), colour), figures))
    if idle := describe_idle(present):
        lines.append(Text(printable(f"{'':10}GPUs held and idle: {idle}"), "yellow"))
    return lines


def _amount(milli: int) -> str:
    return f"{milli / 1000:,.3f}".rstrip("0").rstrip(".")


def gauge(part: float, whole: float, width: int) -> str:
    """Only nothing looks empty, and only the whole looks full, which rich's bars do not promise."""
    share = min(max(part / whole, 0), 1) if whole else 0
    eighths = min(max(round(share * width * 8), share > 0), width * 8 - (share < 1))
    if width == 1:
        return "·▁▂▃▄▅▆▇█"[eighths]
    return ("█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()).ljust(width, "·")


@dataclass
class _GpuGauges:
    """One for each GPU, as wide as lets the `most` that any node has fit the column. Then the model."""

    gpus: list[GpuView]
    most: int

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        room, most, line = options.max_width, max(self.most, 1), Text()
        each = max(min((room - _LONGEST_MODEL) // most - 1, _GAUGE), min(room // most - 1, 2), 1)
        gap = " " if most * (each + 1) <= room else ""
        for gpu in self.gpus:
            used = "x" * each if gpu.withheld else gauge(WHOLE_GPU - gpu.free_milli, WHOLE_GPU, each)
            idle = any(map(is_idle, gpu.holders))
            line.append(used + gap, "red" if gpu.withheld else "yellow" if idle else "green")
        if self.gpus and room - len(line) >= 3:
            model = printable(re.sub("^(NVIDIA |Tesla |GeForce )+", "", self.gpus[0].model))
            line.append(model if gap else f" {model}")
        line.rstrip()
        yield line


def _queue(snapshot: Snapshot, rows: int) -> Table:
    if not snapshot.jobs:
        return _table(["JOB"], [["nothing runs or waits"]])

    def row(job: JobSummary) -> list[RenderableType]:
        return [
            job.id[:8],
            _cut(job.name or "-", _LONGEST_JOB),
            Text(job.state, STATE_COLOURS[job.state]),
            time_between(job.submitted_at, snapshot.time),
            printable(snapshot.reasons.get(job.id) or describe_counts(job.counts)),
        ]

    shown = waiting_first(snapshot.jobs)[:rows]
    of = f"{len(shown)} of {len(snapshot.jobs):,}{'+' if snapshot.more_jobs else ''} jobs"
    titles = ["JOB", "NAME", "STATE", "AGE", f"TASKS ({of})" if len(shown) < len(snapshot.jobs) else "TASKS"]
    return _table(titles, map(row, shown))


def _bids(snapshot: Snapshot, rows: int, width: int) -> Table:
    if not snapshot.bids:
        return _table(["TIME"], [["no auction yet"]])

    def row(event: BidEvent) -> list[RenderableType]:
        price = "" if event.price is None else f"{event.price:,.3f}"
        tasks = plural(event.tasks, "task") if event.tasks else ""
        stops = f", if {plural(len(event.stops), 'task')} would stop" if event.stops else ""
        return [
            f"{event.time.astimezone():%H:%M:%S}",
            Text(event.event, _BID_COLOURS.get(event.event, "")),
            _cut(event.job_name or (event.job or "")[:8], _LONGEST_JOB),
            _cut_middle(event.node or "", width // 5),
            printable(event.reason or f"{price:>10} {tasks}{stops}"),
        ]

    return _table(["TIME", "AUCTION", "JOB", "NODE", "PRICE OR REASON"], map(row, snapshot.bids[-rows:]))


def _table(titles: Sequence[str], rows: Iterable[Sequence[RenderableType]]) -> Table:
    """The last column takes the width that the others leave."""
    table = Table(*(Column(title, no_wrap=True) for title in titles), box=None, pad_edge=False, expand=True)
    table.columns[-1].ratio = 1
    for row in rows:
        table.add_row(*row)
    return table


def _cut(name: str, width: int) -> Text:
    text = Text(printable(name))
    text.truncate(width, overflow="ellipsis")
    return text


def _cut_middle(name: str, width: int) -> Text:
    """Names in a fleet differ at their end."""
    name = printable(name)
    end = name[len(name) - width // 3 :] if cell_len(name) > width else ""
    return _cut(name, max(width - cell_len(end), 1)) + end


def lines_of(drawing: RenderableType, console: Console) -> list[Text]:
    """Each cut to the console's width, and in ASCII where the console cannot show blocks."""

    def encodable(text: str) -> str:
        plain = text.translate(_ASCII) if options.ascii_only else text
        return plain.encode(console.encoding, "replace").decode(console.encoding)

    options = console.options.update(no_wrap=True, overflow="ellipsis")
    rendered = console.render_lines(drawing, options, pad=False)
    return [Text.assemble(*((encodable(text), style or "") for text, style, _ in line)) for line in rendered]
