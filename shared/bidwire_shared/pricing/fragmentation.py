"""A node's idle GPU, split by why the mix's tasks could not use it (Weng et al., USENIX ATC 2023)."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from bidwire_shared.model.resources import Hardware, Resources, Room
from bidwire_shared.pricing.mix import TaskSize
from bidwire_shared.pricing.quote import device_shares, free_gpu, gpu_part

CLASSES = (
    "q1_lack_both",
    "q2_lack_gpu",
    "q3_satisfied",
    "q4_lack_cpu",
    "xl_satisfied",
    "xr_lack_cpu",
    "no_access",
)


class Classifier:
    """Shapes that want the same of GPUs differ only in CPU, so one search finds the weight that fits."""

    def __init__(self, shapes: Iterable[TaskSize]) -> None:
        groups: dict[Resources, list[tuple[int, float]]] = {}
        for shape in sorted(shapes, key=lambda shape: shape.need.cpu_milli):
            groups.setdefault(gpu_part(shape.need), []).append((shape.need.cpu_milli, shape.weight))
        self._groups = [
            (part, [cpu for cpu, _ in group], [0.0, *accumulate(weight for _, weight in group)])
            for part, group in groups.items()
        ]

    def classes(self, hardware: Hardware, room: Room) -> dict[str, float]:
        """Thousandths of a GPU in each class. They sum to the node's free GPU."""
        found = dict.fromkeys(CLASSES, 0.0)
        total = free_gpu(room)
        if not total or not self._groups:
            return found | {"q3_satisfied": float(total)}
        for part, cpus, weights in self._groups:
            served = weights[bisect_right(cpus, room.cpu_milli)]
            starved = weights[-1] - served
            if not part.gpu_count:
                found["xl_satisfied"] += served * total
                found["xr_lack_cpu"] += starved * total
                continue
            suited = roomy = devices = 0
            for share, free in zip(device_shares(hardware, part), room.gpu_milli, strict=False):
                if share and free > 0:
                    suited += free
                    if share <= free:
                        roomy += free
                        devices += 1
            found["no_access"] += weights[-1] * (total - suited)
            if devices < part.gpu_count:
                found["q2_lack_gpu"] += served * suited
                found["q1_lack_both"] += starved * suited
            else:
                found["q3_satisfied"] += served * roomy
                found["q2_lack_gpu"] += served * (suited - roomy)
                found["q4_lack_cpu"] += starved * suited
        return found

    def fragmentation(self, hardware: Hardware, room: Room) -> float:
        return sum(milli for name, milli in self.classes(hardware, room).items() if name != "q3_satisfied")
