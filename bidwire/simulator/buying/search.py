"""For each candidate, the fewest nodes that meet the goal, and the jobs that no number would help."""

import math
from collections.abc import Callable, Hashable, Sequence, Set
from functools import partial
from typing import NamedTuple

from bidwire.simulator.buying.bounds import least_possible, most_of_use
from bidwire.simulator.buying.candidates import Candidate
from bidwire.simulator.buying.least import Least, least
from bidwire.simulator.buying.side_by_side import Report, side_by_side
from bidwire.simulator.buying.trial import Goal, Trial, identity, run_trial
from bidwire.simulator.workload import Workload
from bidwire_shared.model.units import plural
from bidwire_shared.protocol.history_views import Purchase

# The check of an answer may replay so many tasks and nodes in all, or else so many times. A limit in
# seconds would make the answer depend on the machine.
_CHECK_BUDGET = 50_000
_LEAST_CHECKS = 4
# The curve has these parts of the answer too.
_CURVE = (0.25, 0.5, 0.75)
# Nobody knows how many replays a search will take. Each is shown as this part of what is left.
_PART_A_REPLAY = 0.12
_NOBODY: Set[Hashable] = frozenset()


class Finding(NamedTuple):
    """`least` leaves the unplaceable jobs aside. `curve` has whole replays, by their counts."""

    candidate: Candidate
    purchase: Purchase
    least: Least
    curve: dict[int, Trial]


def search(
    workload: Workload,
    candidates: Sequence[Candidate],
    goal: Goal,
    seed: int = 0,
    progress: Callable[[int, int, str], None] = lambda *_: None,
    with_curve: bool = False,
) -> list[Finding]:
    """`progress` is told how much is done, of how much, and the same in words."""
    replays = [0.0] * len(candidates)

    def report(place: int, done: float) -> None:
        replays[place] = done
        left = sum((1 - _PART_A_REPLAY) ** each for each in replays)
        words = f"{replays.count(math.inf)} of {plural(len(replays), 'candidate')} done"
        progress(round(1000 * (len(replays) - left)), 1000 * len(replays), words)

    # The cluster as it is, which is the same for all.
    today = _Trials(workload, candidates[0], goal, seed, {}, partial(report, 0)).trial(0, _NOBODY)

    def find(place: int, tell: Report) -> Finding:
        trials = _Trials(workload, candidates[place], goal, seed, {0: today}, tell)
        purchase, found = trials.answer()
        counts = {round(part * found.added) for part in (*_CURVE, 1)} - {0} | (set() if place else {0})
        curve = {count: trials.trial(count, None) for count in sorted(counts) if with_curve}
        tell(math.inf)
        return Finding(candidates[place], purchase, found, curve)

    findings = side_by_side([partial(find, place) for place in range(len(candidates))], report)
    for finding in findings if with_curve else ():
        finding.curve[0] = findings[0].curve[0]
    return findings


class _Trials:
    """The replays with one candidate. It is given those that have been `made`, by their counts."""

    def __init__(
        self,
        workload: Workload,
        candidate: Candidate,
        goal: Goal,
        seed: int,
        made: dict[int, Trial],
        report: Report,
    ) -> None:
        self._workload, self._candidate, self._goal, self._seed = workload, candidate, goal, seed
        self._made, self._report, self._replays = made, report, len(made)
        self._jobs = workload.jobs_on(workload.nodes)

    def answer(self) -> tuple[Purchase, Least]:
        name, cost = self._candidate.node.name, self._candidate.cost
        if (today := self.trial(0, _NOBODY)).meets() and not today.late:
            return Purchase(name, 0, cost(0), []), Least(0, 0)
        plenty = self.trial(most := most_of_use(self._jobs), None)
        hopeless = {identity(job) for job in plenty.late}
        found = self._least(most, _NOBODY if plenty.meets() else hopeless)
        # Fewer may work where plenty do not. In a small case, that is ruled out too.
        last = most if most - found.added <= self._checks(most) else found.added
        for count in range(found.added, last + 1):
            if (trial := self.trial(count, _NOBODY)).meets():
                names = dict.fromkeys(job.name for job in trial.late if identity(job) in hopeless)
                return Purchase(name, count, cost(count), list(names)), found._replace(added=count)
        return Purchase(name, None, None, list(dict.fromkeys(job.name for job in plenty.late))), found

    def trial(self, count: int, excused: Set[Hashable] | None) -> Trial:
        """One that ended early serves again if enough of its late tasks are not `excused`."""
        known = self._made.get(count)
        if known and (known.is_whole or (excused is not None and known.has_too_many_late(excused))):
            return known
        nodes = self._candidate.added_to(self._workload.nodes, count)
        self._made[count] = run_trial(
            nodes,
            self._workload.jobs_on(nodes),
            self._workload.timing,
            self._goal,
            self._seed,
            excused,
            lambda part: self._report(self._replays + part),
        )
        self._replays += 1
        return self._made[count]

    def _least(self, most: int, excused: Set[Hashable]) -> Least:
        if self.trial(0, excused).meets(excused):
            return Least(0, 0)
        nodes, timing, goal = self._workload.nodes, self._workload.timing, self._goal
        jobs = [job for job in self._jobs if identity(job) not in excused]
        new, may_be_late = self._candidate.node.hardware, goal.may_be_late(len(self._jobs))
        low = min(max(least_possible(nodes, jobs, new, timing, goal.max_wait_s, may_be_late), 1), most)
        # A bound is mostly a few percent of the whole cluster short.
        step = 1 + (len(nodes) + low) // 32
        return least(
            lambda count: self.trial(count, excused).meets(excused), low, most, step, self._checks(low)
        )

    def _checks(self, count: int) -> int:
        return max(_CHECK_BUDGET // (len(self._jobs) + len(self._workload.nodes) + count), _LEAST_CHECKS)
