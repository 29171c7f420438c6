"""A job number is in the names of output files, so none may come twice."""

import asyncio
from types import SimpleNamespace

import pytest

from bidwire.client.slurm_numbers import next_number
from bidwire.slurm.runtime.numbers import id_of


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("BIDWIRE_HOME", str(tmp_path))


def number_after(numbers, count=1, taken=0):
    async def jobs(limit):
        return [SimpleNamespace(id=id_of(number), counts={"queued": 10}) for number in numbers]

    return asyncio.run(next_number(SimpleNamespace(jobs=jobs), count, taken))


def test_a_number_follows_the_elements_of_the_newest_array():
    assert number_after([100_000_020, 100_000_010]) == 100_000_030


def test_clusters_that_know_nothing_of_each_other_get_different_numbers():
    first = number_after([], count=100_000)
    assert number_after([]) == first + 100_000


def test_the_numbers_of_a_removed_array_are_passed_over():
    assert number_after([100_000_000], taken=100_000_010) > 101_000_000
