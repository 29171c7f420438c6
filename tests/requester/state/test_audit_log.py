"""The audit log is bounded, and a snapshot keeps it."""

from bidwire_requester.state import records
from bidwire_requester.state.durable import State


def test_a_flood_of_cancels_pushes_out_nothing_else_and_a_snapshot_keeps_the_order():
    state, loaded = State(), State()
    state.record(records.Audited(0, "ops", "invite", "ada", access_change=("list", 4)))
    state.record(records.Audited(1, "ada", "cancel", "hers"))
    for number in range(10_050):
        state.record(records.Audited(2, "ops", "cancel", str(number)))
    loaded.load(state.snapshot())
    targets = [entry.target for entry in loaded.audit.newest_first()][::-1]
    assert targets == ["ada", "hers", *map(str, range(50, 10_050))]
    assert loaded.audit.access_seen == {"list": 4}
