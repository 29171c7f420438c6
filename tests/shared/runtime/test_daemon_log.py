import json
import os
import subprocess
import sys

import pytest

PRELUDE = """
import logging, os, sys
from datetime import UTC, datetime
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.runtime.daemon_log import configure_logging, log, log_bid
"""
HOSTILE = 'x"\n\x1b[2J\u202e\udc80 level=error'


def program(code):
    return [sys.executable, "-P", "-c", PRELUDE + code]


def logged(code):
    return subprocess.run(program(code), capture_output=True, text=True, check=True).stderr


def test_json_lines_carry_fields_bids_and_what_libraries_log():
    lines = logged(f"""
configure_logging("json")
log.warning("said", node="a", text={HOSTILE!r})
log_bid(BidEvent(datetime.now(UTC), "awarded", "j1", "b", price=0.25))
logging.getLogger("asyncio").error("task failed")
try:
    1 / 0
except ZeroDivisionError:
    log.exception("broke")
""").splitlines()
    said, bid, library, broke = map(json.loads, lines)
    assert (said["event"], said["level"], said["node"], said["text"]) == ("said", "warning", "a", HOSTILE)
    assert (bid["event"], bid["job"], bid["node"], bid["price"]) == ("awarded", "j1", "b", 0.25)
    assert (library["event"], library["level"]) == ("task failed", "error")
    assert "ZeroDivisionError" in broke["exception"]
    assert said["time"].endswith("Z")


def test_users_text_stays_one_quoted_field_of_a_text_line():
    (line,) = logged(f"configure_logging('text'); log.info('said', node='a', text={HOSTILE!r})").splitlines()
    assert line.endswith(r'info     said  node=a  text="x\"\n\u001b[2J\u202e\udc80 level=error"')


def test_only_errors_are_written_until_logging_is_configured():
    said = logged(
        "log.info('a'); log.warning('b'); log.error('c', node='a'); assert 'structlog' not in sys.modules"
    )
    assert said == "bidwire: c  node=a\n"


def test_a_log_that_nobody_reads_stops_nothing_and_counts_what_it_dropped():
    code = """
configure_logging("json")
for n in range(3000):
    log.info("line", text="x" * 4000)
print("done", flush=True)
input()
"""
    pipe = subprocess.PIPE
    with subprocess.Popen(program(code), stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
        assert child.stdout.readline() == "done\n"
        kept = dropped = 0
        while kept + dropped < 3000:
            entry = json.loads(child.stderr.readline())
            kept += entry["event"] == "line"
            dropped += entry.get("count", 0)
        child.communicate("\n")
    assert dropped > 0
    assert kept + dropped == 3000


def test_a_file_opened_after_stderr_was_closed_gets_no_log_lines(tmp_path):
    code = "os.close(2); configure_logging('text'); file = open(sys.argv[1], 'w'); log.info('stray')"
    subprocess.run([*program(code), tmp_path / "record"], check=True)
    assert (tmp_path / "record").read_text() == ""


@pytest.mark.parametrize("trouble", ["closed", "full"])
def test_a_log_that_cannot_be_written_stops_nothing(trouble):
    if trouble == "closed":
        reader, log = os.pipe()
        os.close(reader)
    elif os.path.exists("/dev/full"):
        log = os.open("/dev/full", os.O_WRONLY)
    else:
        pytest.skip("there is no /dev/full")
    code = "configure_logging('text'); log.info('lost'); print('done')"
    ended = subprocess.run(program(code), stdout=subprocess.PIPE, stderr=log, check=False)
    os.close(log)
    assert (ended.returncode, ended.stdout) == (0, b"done\n")
