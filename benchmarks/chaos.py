"""Runs 5,000 tasks while requesters, NATS servers and agents are killed, paused and cut off.

    python benchmarks/chaos.py [--seed N]

It exits with 1 if a promise was broken, and then keeps the logs. The seed fixes the faults and their
times, but not how the processes interleave. It needs Linux, `ip`, and root or user namespaces. The run
has its own network and process namespaces, so the kernel removes all of it when it ends.
"""

import argparse
import os
import random
import sched
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import bidwire
from benchmarks.chaos_audit import audit, task_script
from benchmarks.chaos_site import LOST_AFTER_S, Member, Site
from bidwire.local.nats.programs import find_server
from tests.cluster import until

JOBS, TASKS_PER_JOB, TASK_S = 50, 100, 0.1
# So many kills, and as many pauses.
FAULTS = {"servers": 4, "requesters": 9, "agents": 13}
FAULTS_S = 80
# Long enough for a standby to take over, and then for the node that is cut off to be lost.
PARTITION_S = 35
PATIENCE_S = 120


class Chaos:
    """Deals out the faults. Several overlap, but never two on one member."""

    def __init__(self, site: Site, rng: random.Random) -> None:
        self._site, self._rng = site, rng
        self._clock = sched.scheduler()
        self.dealt: Counter[str] = Counter()
        self.crashes: list[str] = []

    def storm(self, faults: list[tuple[str, str]], seconds: float) -> None:
        rng = self._rng
        for number, (kind, how) in enumerate(faults):
            outlasts_lost_after = kind == "agents" and rng.random() < 0.15
            lasts_s = LOST_AFTER_S + 3 if outlasts_lost_after else rng.uniform(0.2, 2.5)
            fault = (kind, how, lasts_s, rng.randrange(3), rng.random() < 0.6)
            self._clock.enter((number + rng.random()) * seconds / len(faults), 0, self._strike, fault)
        self._clock.run()

    def partition(self) -> None:
        """Cut off the leader, together with one server and one node."""
        site = self._site
        *near, far = site.requesters
        for requester in near:
            self._harm(requester, "kill")
        until(lambda: site.leader() is far, "the far requester to lead", PATIENCE_S)
        for requester in near:
            requester.heal()
        time.sleep(3)
        site.set_link("down")
        time.sleep(PARTITION_S)
        print(f"partition of {PARTITION_S} s: {far.name} led before, and {site.leader().name} after")
        site.set_link("up")

    def restart_crashed(self) -> None:
        for member in self._site.members:
            if not member.harmed and (code := member.process.poll()) is not None:
                last_words = member.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                self.crashes.append(f"{member.name} exited by itself with {code}: {last_words}")
                member.start()

    def _strike(self, kind: str, how: str, lasts_s: float, number: int, at_leader: bool) -> None:
        self.restart_crashed()
        members = getattr(self._site, kind)
        first = [self._site.leader()] if kind == "requesters" and at_leader else []
        victim = next((m for m in [*first, *members[number:], *members] if not m.harmed), None)
        if victim:
            self._harm(victim, how)
            self._clock.enter(lasts_s, 0, victim.heal)
        else:
            self._clock.enter(0.5, 0, self._strike, (kind, how, lasts_s, number, at_leader))

    def _harm(self, victim: Member, how: str) -> None:
        victim.harm(how)
        self.dealt[f"{victim.name[:-1]} {how}s"] += 1


def submit_steadily(client: bidwire.Client, ledger: Path) -> list[str]:
    jobs, start = [], time.monotonic()
    for number in range(JOBS):
        time.sleep(max(start + number * (FAULTS_S + PARTITION_S) * 0.9 / JOBS - time.monotonic(), 0))
        jobs.append(client.submit(task_script(ledger, TASK_S), count=TASKS_PER_JOB).id)
    return jobs


def run(folder: Path, seed: int) -> int:
    rng, site, ledger = random.Random(seed), Site(folder), folder / "ledger"
    ledger.touch()
    site.start()
    chaos, start = Chaos(site, rng), time.monotonic()
    plan = [(kind, how) for kind in Counter(FAULTS).elements() for how in ("kill", "pause")]
    rng.shuffle(plan)
    half = len(plan) // 2
    with ThreadPoolExecutor(1) as pool, bidwire.Client(site.address, patience_s=PATIENCE_S) as client:
        submitting = pool.submit(submit_steadily, client, ledger)
        chaos.storm(plan[:half], FAULTS_S / 2)
        chaos.partition()
        chaos.storm(plan[half:], FAULTS_S / 2)
        started = ledger.read_bytes().count(b"\n")
        jobs = submitting.result()
        try:
            client.wait_many(jobs, PATIENCE_S)
        except TimeoutError:
            print(f"jobs were still unfinished {PATIENCE_S} s after the last fault")
        elapsed_s = time.monotonic() - start
        chaos.restart_crashed()
        faults, figures = audit(client, jobs, ledger)
    faults = chaos.crashes + faults
    losses = sum(len(requester.logged("node lost")) for requester in site.requesters)
    print(f"{chaos.dealt.total()} faults:", ", ".join(f"{n} {k}" for k, n in sorted(chaos.dealt.items())))
    print(f"{len(site.epochs())} leaders in turn; nodes were declared lost {losses} times")
    print(f"{figures['succeeded']:,} of {JOBS * TASKS_PER_JOB:,} tasks succeeded in {elapsed_s:.0f} s")
    print(f"{started:,} attempts had started when the last fault ended")
    print(f"{figures['lost_attempts']} attempts were lost, and {figures['ran_again']} tasks ran again")
    print(f"{len(faults)} violations", *faults[:20], sep="\n")
    return int(bool(faults))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes too")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return run(args.inside, args.seed)
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        parser.error(f"it needs {', '.join(missing)} on PATH: install util-linux and iproute2")
    subprocess.run([find_server(), "-v"], check=True)
    folder = tempfile.mkdtemp(prefix="bidwire-chaos-")
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    as_root = ["--map-root-user"] if os.geteuid() else []
    inside = [sys.executable, "-uP", os.path.abspath(__file__), f"--seed={args.seed}", f"--inside={folder}"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("BIDWIRE_")}
    env |= {"BIDWIRE_HOME": f"{folder}/home", "BIDWIRE_NATS_SERVER": find_server()}
    if subprocess.run([*unshare, *as_root, *inside], cwd=folder, env=env, check=False).returncode:
        print(f"failed with seed {args.seed}; the logs are in {folder}")
        return 1
    if args.keep:
        print(f"the logs are in {folder}")
    else:
        shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
