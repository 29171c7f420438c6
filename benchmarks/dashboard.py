"""How soon the dashboard shows a large cluster and a long log, and what open pages cost the requester."""

import contextlib
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from measuring import PATIENCE_S, cpu_seconds, describe_machine, figure, note, prepare, print_table
from rig import Rig, open_rig, processes_flag

from bidwire.simulator.trace import TraceNode
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.resources import Device, Hardware, Resources
from tests.browser import Dashboard, open_browser

_OWNERS = 10
_GPUS = (1000, 1000, 2000, 4000)
_HARDWARE = Hardware(64_000, 2**39, 2**40, (Device("A100", 80 * 2**30),) * 4)
_LOG_LINE = 100
_LOG_BYTES = 60_000_000


def fill(rig: Rig, nodes: int, jobs: int, processes: int) -> None:
    """Every GPU is held, and the other jobs wait. No task ends, so only the pages make work."""
    fleet = rig.add_fleet([TraceNode(f"node{n}", _HARDWARE) for n in range(nodes)], PATIENCE_S, processes)
    rng = random.Random(0)
    for owner in range(_OWNERS):
        specs = [
            JobSpec(
                ("python", "train.py", f"--seed={n}"),
                name=f"run-{n}",
                resources=Resources(4000, 2**34, 0, gpu),
            )
            for n, gpu in enumerate(rng.choices(_GPUS, k=jobs // _OWNERS))
        ]
        with rig.client_named(f"owner{owner}") as client:
            client.submit_many(specs)
    rig.until(lambda: time.sleep(1) or rig.client.pools()[0].free.gpu_milli <= 40 * nodes, "the GPUs to fill")
    note(f"{fleet.started:,} tasks run")


def views(rig: Rig) -> dict[str, tuple[str, str]]:
    """Each one's address, and what it must show to count as usable."""
    waiting = rig.client.jobs(states=["queued"], limit=1)[0].id
    oldest = rig.client.jobs(states=["running"])[-1].id
    return {
        "Cluster, with its charts": ("/", "main:has(.dense path):has(.plot)"),
        "a node": ("/nodes/node7", ".cell"),
        "Jobs": ("/jobs", ".job-title"),
        "Jobs, a search that reads every job": ("/jobs?q=nowhere", ".empty"),
        "a waiting job, with why": (f"/jobs/{waiting}", ".reason"),
        "a running job's logs": (f"/jobs/{oldest}/logs", ".empty"),
        "Auctions, live": ("/auctions", ".matrix"),
        "Auctions of the oldest job": (f"/auctions?job={oldest}", ".matrix"),
        "People": ("/people", "main:has(.measured):not(:has(.loading))"),
        "New job": ("/submit", ".field"),
    }


@contextlib.contextmanager
def served(rig: Rig) -> Iterator[tuple[Dashboard, Any]]:
    with rig.popen("web", "--port=0", "--no-open") as process, open_browser() as browser:
        try:
            web, context = Dashboard(process), browser.new_context(viewport={"width": 1360, "height": 800})
            # Chromium's own start is not the dashboard's. This also caches the scripts.
            with contextlib.closing(context.new_page()) as page:
                seconds_to_show(page, web, "/nowhere", ".empty")
            yield web, context
        finally:
            process.terminate()


def seconds_to_show(page: Any, web: Dashboard, path: str, selector: str) -> float:
    """From entering the address in a new tab until the frame that shows it."""
    began = time.perf_counter()
    page.goto(f"{web.origin}{path}{'?&'['?' in path]}token={web.token}", wait_until="commit")
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
    page.evaluate("new Promise(requestAnimationFrame)")
    return time.perf_counter() - began


def cores(rig: Rig, window_s: float) -> float:
    before = cpu_seconds(rig.requester.pid)
    time.sleep(window_s)
    return (cpu_seconds(rig.requester.pid) - before) / window_s


def pages(nodes: int, jobs: int, processes: int, window_s: float, pictures: Path | None) -> dict[str, float]:
    with open_rig() as rig:
        fill(rig, nodes, jobs, processes)
        wanted, figures = views(rig), {}
        with served(rig) as (web, browser):
            for name, view in wanted.items():
                with contextlib.closing(browser.new_page()) as page:
                    figures[f"{name}, s"] = seconds_to_show(page, web, *view)
                    if pictures:
                        page.screenshot(path=pictures / f"{name}.png")
            figures["the requester with no page open, cores"] = idle = cores(rig, window_s / 3)
            for view in wanted.values():
                seconds_to_show(browser.new_page(), web, *view)
            figures["what those ten pages add, all open and visible, cores"] = cores(rig, window_s) - idle
            if any(page.evaluate("document.hidden") for page in browser.pages):
                raise click.ClickException("a page was hidden, and so did not refresh")
        return figures


def long_log() -> dict[str, float]:
    with open_rig() as rig, served(rig) as (web, browser):
        rig.add_agents(1, 2)
        figures = {}
        for name, lines in ("a log of one line", 1), ("a log of 60 MB", _LOG_BYTES // _LOG_LINE):
            job = rig.client.submit(f"seq -f %0{_LOG_LINE - 1}.0f {lines}")
            job.wait(PATIENCE_S)
            page = browser.new_page()
            figures[f"the end of {name}, s"] = seconds_to_show(page, web, f"/jobs/{job.id}/logs", ".log")
            if int(page.locator(".log").text_content().split()[-1]) != lines:
                raise click.ClickException("the page does not show the last line")
        return figures


@click.command(help=__doc__)
@click.option("--nodes", default=5000, show_default=True)
@click.option("--jobs", default=100_000, show_default=True)
@click.option(
    "--window", default=60.0, show_default=True, help="For how many seconds the ten pages stay open."
)
@click.option("--only", type=click.Choice(["pages", "log"]))
@click.option("--pictures", type=click.Path(exists=True, path_type=Path), help="A folder for screenshots.")
@processes_flag
def main(
    nodes: int, jobs: int, window: float, only: str | None, pictures: Path | None, processes: int
) -> None:
    prepare()
    note(describe_machine())
    figures = {} if only == "log" else pages(nodes, jobs, processes, window, pictures)
    figures |= {} if only == "pages" else long_log()
    print_table(["what", "figure"], [(name, figure(value)) for name, value in figures.items()])


if __name__ == "__main__":
    main()
