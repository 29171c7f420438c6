"""`at` and `cron`, as people type them."""

import time
from datetime import UTC, datetime, timedelta

import pytest
import tzlocal

from bidwire.jobfile import job_document, make_job
from bidwire_shared.errors import InputError


@pytest.fixture(autouse=True)
def _in_oslo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Europe/Oslo")
        time.tzset()
        tzlocal.reload_localzone()
        yield
    time.tzset()
    tzlocal.reload_localzone()


def spec(**fields):
    return make_job(command=["true"], **fields)


@pytest.mark.parametrize(
    "typed",
    [
        *("2031-03-01T14:30", " 2031-03-01 14:30:00", "2031-03-01t13:30z", "2031-03-01 13:30 UTC"),
        *(datetime(2031, 3, 1, 14, 30), datetime(2031, 3, 1, 13, 30, tzinfo=UTC)),
    ],
)
def test_a_time_without_a_zone_is_the_callers(typed):
    assert spec(at=typed).start_at == datetime(2031, 3, 1, 13, 30, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("typed", ["+2h", "2h", "now+2h", "Now + 2 hours", "in 120 min", timedelta(hours=2)])
def test_a_delay_counts_from_now(typed):
    before = time.time()
    assert before + 7199 < spec(at=typed).start_at < time.time() + 7201


@pytest.mark.parametrize(("typed", "most_h"), [("3:00", 25), ("03:00:00", 25), ("Tomorrow at 3:00", 28)])
def test_a_time_of_day_is_the_next_one(typed, most_h):
    at = spec(at=typed).start_at
    assert time.time() < at < time.time() + most_h * 3600
    assert f"{datetime.fromtimestamp(at):%H:%M}" == "03:00"


@pytest.mark.parametrize("typed", ["soon", "", "25:00", "03/04/2031", "2031-02-30", "1500", "9999-01-01"])
def test_an_unclear_time_is_refused(typed):
    with pytest.raises(InputError, match="is not a time"):
        spec(at=typed)


def test_a_cron_line_keeps_the_callers_zone_or_its_own():
    assert spec(cron=" 0  3 * * Mon-Fri").cron == "CRON_TZ=Europe/Oslo 0 3 * * Mon-Fri"
    assert spec(cron="tz=Asia/Tokyo @Daily").cron == "CRON_TZ=Asia/Tokyo @Daily"
    both = spec(cron="0 3 * * *", at="2031-03-01")
    assert make_job(**job_document(both)) == both


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("0 3 * *", "4 of five"),
        ("0 3 * * * backup.sh", "6 of five"),
        ("0 24 * * *", "bad hour"),
        ("0 0 30 2 *", "bad day"),
        ("@reboot", "not a cron line"),
        ("CRON_TZ=../../etc/passwd @daily", "no time zone"),
        ("CRON_TZ=Mars/Base @daily", "no time zone"),
    ],
)
def test_a_bad_cron_line_is_refused_with_its_fault(typed, why):
    with pytest.raises(InputError, match=why):
        spec(cron=typed)
