"""The ledger's file under crashes and long use."""

import os
from pathlib import Path

from bidwire_node.keeper.ledger import Intent, Ledger, read_ledger
from bidwire_node.keeper.protocol import Exited, Forget, Identity

STORED = Path(__file__).with_name("ledger-v1").read_bytes()


def intent(seq):
    return Intent(seq, Identity("job", seq, 1), 1.0, seq)


def test_a_write_torn_anywhere_loses_only_itself(tmp_path):
    def read(content):
        (tmp_path / "ledger").unlink(missing_ok=True)
        (tmp_path / "ledger").write_bytes(content)
        return read_ledger(str(tmp_path / "ledger"))

    for cut in range(STORED.index(b"\n") + 1, len(STORED)):
        whole_records = STORED[: STORED.rindex(b"\n", 0, cut) + 1]
        assert read(STORED[:cut] + bytes(cut % 2 * 100)) == read(whole_records)


def test_a_page_that_a_power_cut_lost_ends_the_ledger(tmp_path):
    path, start = tmp_path / "ledger", STORED.index(b"\n") + 1
    for cut in range(start, len(STORED) - 40, 7):
        path.write_bytes(STORED[:cut])
        expected = read_ledger(str(path))
        path.write_bytes(STORED[:cut] + bytes(30) + STORED[cut + 30 :])
        assert read_ledger(str(path)) == expected


def test_writing_goes_on_after_a_torn_tail(tmp_path):
    path = tmp_path / "ledger"
    path.write_bytes(STORED + b'0badc0de {"type":"inte')
    Ledger(str(path)).intend(intent(9), 0)
    assert list(read_ledger(str(path))) == [2, 3, 9]


def test_compaction_bounds_the_file_and_keeps_what_is_held(tmp_path):
    path = tmp_path / "ledger"
    ledger = Ledger(str(path))
    ledger.intend(intent(0), 0)
    for seq in range(1, 20_000):
        ledger.intend(intent(seq), 1)
        ledger.note(Exited(seq, 2.0, exit_code=0))
        ledger.note(Forget([seq]))
        if seq % 2000 == 0:
            ledger.maintain()
    assert path.stat().st_size < 2 << 20
    assert list(read_ledger(str(path))) == [0]


def test_only_what_stays_unforgotten_is_synced(tmp_path, monkeypatch):
    ledger, synced = Ledger(str(tmp_path / "ledger")), []
    monkeypatch.setattr(os, "fsync", synced.append)
    ledger.intend(intent(1), 0)
    ledger.note(Forget([1]))
    ledger.maintain()
    assert not synced
    ledger.intend(intent(2), 0)
    ledger.maintain()
    ledger.maintain()
    assert len(synced) == 1
