"""Lays out one frame of `top`, for a screen of any size."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime

import click

from bidwire.cli.display.output import STATE_COLOURS, describe_counts, shown_state
from bidwire.terminal import bar, cut, width_of
from bidwire_shared.model.resources import WHOLE_GPU
from bidwire_shared.model.units import format_duration, format_size, plural
from bidwire_shared.protocol.views import BidEvent, GpuView, JobSummary, NodeView, View
from bidwire_shared.text import printable

# Pieces of text, each with its colour, "bold" or "".
Line = list[tuple[str, str]]

_BID_COLOURS = {"bid": "cyan", "awarded": "green", "declined": "yellow", "no_reply": "yellow", "gap": "red"}
_GAUGE = 8
_LONGEST_MODEL = 8
_LONGEST_JOB = 14


class Snapshot(View):
    """`jobs` have not ended, and `more_jobs` says that older ones were left out. `reasons` are by job id."""

    time: datetime
    nodes: list[NodeView]
    jobs: list[JobSummary]
    more_jobs: bool
    reasons: dict[str, str]
    bids: list[BidEvent]


def _by_name(node: NodeView) -> str:
    """Puts gpu-2 before gpu-10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), node.name)


def _load(node: NodeView) -> float:
    free, total = node.free, node.total
    pairs = [(free.gpu_milli, total.gpu_milli), (free.cpu_milli, total.cpu_milli)]
    return next((1 - part / whole for part, whole in pairs if whole), 0)


ORDERS: dict[str, Callable[[NodeView], float]] = {
    "busiest": lambda node: -_load(node),
    "idlest": _load,
    "name": lambda _: 0,
}


class Dashboard:
    """`first` is the top node shown. With no `order`, nodes go by name if all fit, else busiest first."""

    def __init__(self, order: str | None = None) -> None:
        self.order = order
        self.first = 0
        self.page = 1

    def frame(self, snapshot: Snapshot, width: int, height: int) -> list[Line]:
        head = _totals(snapshot, width)
        wanted = [max(len(rows), 1) for rows in (snapshot.nodes, snapshot.jobs, snapshot.bids)]
        # Each part has a blank line and a title.
        self.page, job_rows, bid_rows = _share_out(height - len(head) - 2 * len(wanted), wanted)
        parts = [
            self._nodes(snapshot.nodes, width),
            _queue(snapshot, job_rows),
            _bids(snapshot, bid_rows, width),
        ]
        return [*head, *(line for part in parts for line in ([], *part))][:height]

    def _nodes(self, nodes: list[NodeView], width: int) -> list[Line]:
        if not nodes:
            return [[("NODE", "bold")], [("none has joined: `bidwire node` starts one", "")]]
        order = self.order or ("name" if len(nodes) <= self.page else "busiest")
        ordered = sorted(nodes, key=lambda node: (node.state == "lost", ORDERS[order](node), _by_name(node)))
        self.first = max(min(self.first, len(nodes) - self.page), 0)
        shown = ordered[self.first : self.first + self.page]
        # Widths come from all nodes, so that columns stay put while the list scrolls.
        longest = min(max(width_of(printable(node.name)) for node in nodes), width // 5)
        rows = [
            [
                (_cut_middle(printable(node.name), longest), ""),
                _state(node),
                (f"{node.running:,}", ""),
                (bar(node.total.cpu_milli - node.free.cpu_milli, node.total.cpu_milli, _GAUGE), "cyan"),
                (bar(node.total.memory_bytes - node.free.memory_bytes, node.total.memory_bytes, 6), "blue"),
            ]
            for node in shown
        ]
        title, *lines = _columns(["NODE".ljust(longest), "STATE", "TASKS", "CPU", "MEMORY"], rows)
        if most := max(len(node.gpus) for node in nodes):
            room = width - sum(width_of(text) for text, _ in title)
            title.append(("GPUS  ", "bold"))
            for line, node in zip(lines, shown, strict=True):
                line.extend(_gpus(node.gpus, most, room))
        if len(shown) < len(nodes):
            lines.append([(f"{self.first + 1:,}-{self.first + len(shown):,} of {len(nodes):,}", "bold")])
            lines[-1].append((", by name" if order == "name" else f", {order} first", ""))
        return [title, *lines]


def _share_out(rows: int, wanted: list[int]) -> list[int]:
    """Nodes get two rows for each of the others'. What a part does not need goes to the rest."""
    given = [1] * len(wanted)
    while sum(given) < rows and (short := [at for at, most in enumerate(wanted) if given[at] < most]):
        given[min(short, key=lambda at: given[at] / (2 if at == 0 else 1))] += 1
    if 1 < given[0] < wanted[0]:
        given[0] -= 1  # For the line that says which nodes these are.
    return given


def _totals(snapshot: Snapshot, width: int) -> list[Line]:
    states = Counter(_state(node)[0] for node in snapshot.nodes)
    unwell = describe_counts({state: count for state, count in states.items() if state != "ready"})
    tasks = {state: sum(job.counts[state] for job in snapshot.jobs) for state in ("running", "queued")}
    more = "+" if snapshot.more_jobs else ""
    summary = [
        (plural(len(snapshot.nodes), "node"), "bold"),
        (f" ({unwell})" if unwell else "", "yellow"),
        (f"  tasks: {tasks['running']:,}{more} running, {tasks['queued']:,}{more} queued", ""),
    ]
    present = [node for node in snapshot.nodes if node.state != "lost"]
    lines = [[(f"{snapshot.time.astimezone():%H:%M:%S}  ", ""), *summary]]
    for title, field, words, colour in (
        ("CPU", "cpu_milli", _amount, "cyan"),
        ("memory", "memory_bytes", format_size, "blue"),
        ("GPU", "gpu_milli", _amount, "green"),
    ):
        if total := sum(getattr(node.total, field) for node in present):
            used = total - sum(getattr(node.free, field) for node in present)
            figures = f" {used / total:4.0%}  {words(used)} of {words(total)}"
            lines.append([(f"{title:10}", ""), (bar(used, total, width // 3), colour), (figures, "")])
    return lines


def _amount(milli: int) -> str:
    return f"{milli / 1000:,.3f}".rstrip("0").rstrip(".")


def _state(node: NodeView) -> tuple[str, str]:
    state = shown_state(node)
    return state, STATE_COLOURS[state]


def _gpus(gpus: list[GpuView], most: int, room: int) -> Line:
    """A bar for each, as wide as the fullest node allows. One column wide, a bar rises instead."""
    each = max(min((room - _LONGEST_MODEL) // most - 1, _GAUGE), min(room // most - 1, 2), 1)
    gap = " " if most * (each + 1) <= room else ""
    line: Line = []
    for gpu in gpus:
        used = bar(WHOLE_GPU - gpu.free_milli, WHOLE_GPU, each)
        line.append(("x" * each + gap, "red") if gpu.withheld else (used + gap, "green"))
    left = room - len(gpus) * (each + len(gap))
    if gpus and left >= 3:
        model = printable(re.sub("^(NVIDIA |Tesla |GeForce )+", "", gpus[0].model))
        line.append((cut(model if gap else f" {model}", left), ""))
    return line


def waiting_first(jobs: list[JobSummary]) -> list[JobSummary]:
    return sorted(jobs, key=lambda job: (job.state != "queued", job.submitted_at))


def _queue(snapshot: Snapshot, rows: int) -> list[Line]:
    if not snapshot.jobs:
        return [[("JOB", "bold")], [("nothing runs or waits", "")]]

    def row(job: JobSummary) -> Line:
        return [
            (job.id[:8], ""),
            (cut(printable(job.name or "-"), _LONGEST_JOB), ""),
            (job.state, STATE_COLOURS[job.state]),
            (format_duration(max(round((snapshot.time - job.submitted_at).total_seconds()), 0)), ""),
            (printable(snapshot.reasons.get(job.id) or describe_counts(job.counts)), ""),
        ]

    shown = waiting_first(snapshot.jobs)[:rows]
    of = f"{len(shown)} of {len(snapshot.jobs):,}{'+' if snapshot.more_jobs else ''} jobs"
    title = ["JOB", "NAME", "STATE", "AGE", f"TASKS ({of})" if len(shown) < len(snapshot.jobs) else "TASKS"]
    return _columns(title, [row(job) for job in shown], pad_last=False)


def _bids(snapshot: Snapshot, rows: int, width: int) -> list[Line]:
    if not snapshot.bids:
        return [[("TIME", "bold")], [("no auction yet", "")]]

    def row(event: BidEvent) -> Line:
        price = "" if event.price is None else f"{event.price:,.3f}"
        outcome = event.reason or f"{price:>10} {plural(event.tasks, 'task') if event.tasks else ''}"
        return [
            (f"{event.time.astimezone():%H:%M:%S}", ""),
            (event.event, _BID_COLOURS.get(event.event, "")),
            (cut(printable(event.job_name or (event.job or "")[:8]), _LONGEST_JOB), ""),
            (_cut_middle(printable(event.node or ""), width // 5), ""),
            (printable(outcome), ""),
        ]

    titles = ["TIME", "AUCTION", "JOB", "NODE", "PRICE OR REASON"]
    return _columns(titles, [row(event) for event in snapshot.bids[-rows:]], pad_last=False)


def _columns(titles: Sequence[str], rows: list[Line], pad_last: bool = True) -> list[Line]:
    table = [[(title, "bold") for title in titles], *rows]
    widths = [max(width_of(text) for text, _ in column) + 2 for column in zip(*table, strict=True)]
    widths[-1] *= pad_last
    return [
        [
            (text + " " * (width - width_of(text)), style)
            for (text, style), width in zip(row, widths, strict=True)
        ]
        for row in table
    ]


def _cut_middle(name: str, width: int) -> str:
    """Names in a fleet differ at their end."""
    if width_of(name) <= width:
        return name
    end = name[len(name) - width // 3 :]
    return cut(name, max(width - width_of(end), 1)) + end


def painted(line: Line, width: int, colour: bool) -> str:
    """At most `width` columns."""
    pieces = []
    for text, style in line:
        shown = text[:width] if text.isascii() and width_of(text.rstrip()) <= width else cut(text, width)
        width -= width_of(shown)
        if colour and style:
            shown = click.style(shown, bold=True) if style == "bold" else click.style(shown, fg=style)
        pieces.append(shown)
    return "".join(pieces).rstrip()
