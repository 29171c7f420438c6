"""Picks one state of each rank's part of a checkpoint, so that together they are of one training step.

No script says which step a file is of. But ranks save in step, and then leave their parts alone for long. So
the parts that belong together stood side by side for longer than it took all ranks to write them.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from bidwire_shared.protocol.transfer import PartState

# A rank that has written nothing so long after another has no part in that checkpoint.
LONGEST_LAG_S = 60.0
_COMPLETE = ("finished", "saved")


def matching_parts(ranks: Sequence[Sequence[PartState]], ends_with_rank_0: bool) -> list[PartState] | None:
    """The newest that match, by rank. Each rank's states are in order, and all times are on one clock."""
    if ends_with_rank_0 and any(state.ending == "finished" for state in ranks[0]):
        # The others were stopped only because the work was done.
        ranks = [[replace(it, ending="finished") if it.ending else it for it in states] for states in ranks]
    # One rank may write before another has started, which does not make the other's start the newer state.
    start = min((it.before for states in ranks for it in states if it.is_early), default=0)
    ranks = [[_from(start, it) if it.is_early else it for it in states] for states in ranks]
    for newest in sorted((state for states in ranks for state in states), key=lambda state: -state.since):
        parts = []
        for states in ranks:
            part = next((state for state in reversed(states) if state.since <= newest.since), None)
            if not (part and _goes_with(part, newest)):
                break
            parts.append(part)
        else:
            return parts
    return None


def _from(start: float, state: PartState) -> PartState:
    return replace(state, before=start, since=start if state.since == state.before else state.since)


def _goes_with(part: PartState, newest: PartState) -> bool:
    """`newest` is the last of the set to have been written."""
    if part.since == newest.since or part.ending in _COMPLETE:
        return True
    half_period_s = (newest.since - newest.before) / 2
    # This rank wrote when that one last did, so it is behind, however long it has been hanging.
    wrote_then = part.has_files and abs(part.since - newest.before) < half_period_s
    # A first write may come so soon after the start as to seem of that time.
    if wrote_then and not (newest.is_early and part.since != part.before):
        return False
    had_its_chance = part.ending == "obeyed" and newest.ending in _COMPLETE
    newest_until = math.inf if newest.ending in _COMPLETE else newest.until
    together_s = min(math.inf if had_its_chance else part.until, newest_until) - newest.since
    lag_s = min(newest.since - part.since, half_period_s)
    return together_s > min(max(lag_s, (newest.until - newest.since) / 2), LONGEST_LAG_S)
