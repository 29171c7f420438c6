"""Keeps a GPU out of use after a fatal error, and lets it recover."""

from bidwire_node.hardware.gpus.reading import Fault, Reading
from bidwire_node.hardware.gpus.record import Failure

REST_S = 300.0
_MAX_REST_S = 24 * 3600.0


class Health:
    """NVML does not tell when an Xid is over. So the device rests, and is then tried again.

    `failures` is by UUID, and is changed in place.
    """

    def __init__(self, failures: dict[str, Failure]) -> None:
        self._failures = failures
        self._ecc_errors: dict[str, int] = {}

    def failed(self, gpu: str, error: str, now: float) -> None:
        last = self._failures.get(gpu)
        if last and now < last.until:
            # One fault sets off several errors, and the first names the cause.
            self._failures[gpu] = Failure(last.error, max(last.until, now + REST_S), last.times)
            return
        times = last.times if last and now < last.until + _MAX_REST_S else 0
        self._failures[gpu] = Failure(error, now + min(REST_S * 4**times, _MAX_REST_S), times + 1)

    def fault(self, gpu: str, reading: Reading, now: float) -> Fault | None:
        if reading.answered:
            if reading.ecc_errors > self._ecc_errors.get(gpu, reading.ecc_errors):
                self.failed(gpu, "an ECC error", now)
            self._ecc_errors[gpu] = reading.ecc_errors
        last = self._failures.get(gpu)
        if last and now < last.until:
            return Fault(
                f"it has had {last.error}, and rests before it is tried again: see dmesg", fatal=True
            )
        return reading.fault
