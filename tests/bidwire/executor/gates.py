"""Tells which processes have reached a gate. It is apart from `calls`, which workers import."""

from tests.cluster import until


def entered(gate, count=1):
    def pids():
        return {int(path.name.rpartition("-")[2]) for path in gate.parent.glob(f"{gate.name}.entered-*")}

    until(lambda: len(pids()) >= count, f"{count} calls to start")
    return pids()
