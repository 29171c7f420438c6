"""The ranker and the job kind that docs/architecture.md shows work as it says, and its paths exist."""

import re
import typing

import pytest

from bidwire_requester import kinds
from bidwire_requester.ranking import chain
from bidwire_shared.model.job import JobType
from tests.faults.driving import cluster, finish, nodes_of, submit
from tests.faults.scenario import job, node
from tests.places import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
PACKAGES = ("bidwire", "requester/bidwire_requester", "compute_node/bidwire_node", "shared/bidwire_shared")


@pytest.fixture
def shown():
    names = {}
    exec("".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)), names)
    return names


def test_the_ranker_steers_jobs(shown, monkeypatch):
    monkeypatch.setitem(chain.RANKERS, "fast_disk", shown["rank_fast_disk"])
    world = cluster(node("fast", labels={"fast-disk": "yes"}), *(node(name) for name in "abcde"))
    assert [nodes_of(submit(world, job(0.3), wait=1)) for _ in range(5)] == [["fast"]] * 5


def test_the_kind_waits_a_minute_between_tries(shown, monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "batch", shown["Polling"]())
    world = cluster(node("a"))
    polling = submit(world, job(0.3, 1, 0, retries=1))
    finish(world, polling)
    first, second = polling.tasks[0].attempts
    assert second.started_at - first.ended_at == pytest.approx(60, abs=1)


def test_every_path_that_it_names_exists():
    to_write = set(re.findall(r"[Ww]rite `([\w/.]+)`", PAGE))
    paths = set(re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)) - to_write
    assert len(paths) > 50
    folders = [ROOT / "tests", *(ROOT / package for package in PACKAGES)]
    missing = [p for p in paths if not (ROOT / p).exists() and not any(any(f.rglob(p)) for f in folders)]
    assert missing == []


def test_every_type_of_job_has_a_kind():
    assert set(typing.get_args(JobType)) <= set(kinds.KINDS)
