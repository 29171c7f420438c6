"""A trouble that lasts, and when to try again."""

from dataclasses import dataclass


@dataclass(slots=True)
class Backoff:
    first_s: float = 1.0
    most_s: float = 300.0
    factor: float = 2.0
    problem: str | None = None
    until: float = 0.0
    _wait_s: float = 0.0

    def fail(self, problem: str, now: float) -> None:
        """Failures within one wait count once, since they come from calls that were made together."""
        if now >= self.until:
            self._wait_s = min(self._wait_s * self.factor or self.first_s, self.most_s)
        self.problem, self.until = problem, now + self._wait_s

    def clear(self) -> None:
        self.problem, self.until, self._wait_s = None, 0.0, 0.0
