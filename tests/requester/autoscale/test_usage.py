from datetime import datetime

import pytest

from bidwire_requester.autoscale.usage import usage
from bidwire_requester.state import fleet as fleet_module
from bidwire_requester.state import fleet_records
from bidwire_requester.state.fleet import Fleet
from bidwire_shared.errors import InputError
from bidwire_shared.protocol.api import GetUsage


def at(text):
    return datetime.fromisoformat(f"2026-{text}+00:00").timestamp()


NOW = at("02-02T06:00")


def made():
    fleet = Fleet()
    lives = [
        ("gpu", "01-31T22:30", "02-01T01:00"),
        ("gpu", "01-31T23:00", "01-31T23:30"),
        ("cpu", "01-30T00:00", None),
    ]
    for serial, (pool, start, end) in enumerate(lives, 1):
        node = f"n{serial}"
        fleet.apply(
            fleet_records.LaunchPlanned(
                node, pool, "local", serial, 8000, 2 * (pool == "gpu"), at(start) - 60
            )
        )
        fleet.apply(fleet_records.InstanceSeen(node, "i", at(start)))
        if end:
            fleet.apply(fleet_records.InstanceStopped(node, at(end)))
            fleet.apply(fleet_records.InstanceForgotten(node))
    return fleet


def hours(**request):
    return [(f"{r.start:%m-%dT%H:%M}", r.node_hours) for r in usage(made(), GetUsage(**request), NOW)]


def test_all_time_has_a_row_for_each_pool_and_counts_what_still_runs():
    rows = [(r.pool, r.node_hours, r.cpu_hours, r.gpu_hours) for r in usage(made(), GetUsage(), NOW)]
    assert rows == [("cpu", 78, 624, 0), ("gpu", 3, 24, 6)]


@pytest.mark.parametrize(
    ("pool", "period", "expected"),
    [
        ("gpu", "hour", [("01-31T22:00", 0.5), ("01-31T23:00", 1.5), ("02-01T00:00", 1)]),
        ("cpu", "day", [("01-30T00:00", 24), ("01-31T00:00", 24), ("02-01T00:00", 24), ("02-02T00:00", 6)]),
        ("cpu", "week", [("01-26T00:00", 72), ("02-02T00:00", 6)]),
        ("gpu", "month", [("01-01T00:00", 2), ("02-01T00:00", 1)]),
    ],
)
def test_a_lifetime_is_cut_at_the_edges_of_periods(pool, period, expected):
    assert hours(pool=pool, period=period) == expected


def test_since_and_until_cut_it_too():
    assert hours(pool="gpu", since=at("01-31T23:15"), until=at("02-01T00:00")) == [("01-31T23:15", 1)]
    with pytest.raises(InputError, match="swap"):
        hours(since=2, until=1)


def test_old_lifetimes_are_summed_by_day_and_lose_no_hour(monkeypatch):
    by_day = hours(pool="gpu", period="day")
    monkeypatch.setattr(fleet_module, "MAX_LIFETIMES", 0)
    assert not made().lifetimes
    assert hours(pool="gpu", period="day") == by_day == [("01-31T00:00", 2), ("02-01T00:00", 1)]
