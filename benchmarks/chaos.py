"""Runs three owners' tasks while daemons are killed, paused and cut off, and their disks are filled.

    python benchmarks/chaos.py [--seed N] [--size 0.25]

The tasks are 5,000 short ones, 200 with files, and trainers that save checkpoints on one to three nodes.
It exits with 1 if a promise was broken, and then keeps the logs. The seed fixes the faults and their
times, but not how the processes interleave. It needs Linux, `ip`, and root or user namespaces. The run
has its own network, mount and process namespaces, so the kernel removes all of it when it ends.
Colleagues' tasks are confined only if it runs as root.
"""

import argparse
import contextlib
import os
import random
import sched
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import bidwire
from benchmarks.chaos_audit import Evidence, audit
from benchmarks.chaos_site import LOST_AFTER_S, Member, Site
from benchmarks.chaos_work import fetch_saves, plans, submit_steadily
from bidwire.local.nats.programs import find_server
from tests.cluster import until

# So many kills, and as many pauses.
FAULTS = {"servers": 4, "requesters": 9, "agents": 13}
FULL_DISKS = {"servers": 2, "agents": 6}
FAULTS_S = 80
# Long enough for a standby to take over, and then for the node that is cut off to be lost.
PARTITION_S = 35
FULL_STORE_S = 5
PATIENCE_S, _LOOK_S = 300, 5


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
        self.restart_crashed()
        site.set_link("down")
        time.sleep(PARTITION_S)
        print(f"partition of {PARTITION_S} s: {far.name} led before, and {site.leader().name} after")
        site.set_link("up")

    def fill_store(self) -> None:
        """Every server's disk at once, so that nothing can be written."""
        for server in self._site.servers:
            self._harm(server, "fill")
        time.sleep(FULL_STORE_S)
        for server in self._site.servers:
            server.heal()

    def restart_crashed(self) -> None:
        for member in self._site.members:
            if not member.harmed and (code := member.process.poll()) is not None:
                last_words = member.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                # One that finds no server as it starts leaves the next try to its service manager.
                if not last_words.startswith("bidwire: error: cannot reach the cluster"):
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


def fault_plan(rng: random.Random, size: float) -> list[tuple[str, str]]:
    counts = {(kind, how): count for kind, count in FAULTS.items() for how in ("kill", "pause")}
    counts |= {(kind, "fill"): count for kind, count in FULL_DISKS.items()}
    plan = [fault for fault, count in counts.items() for _ in range(max(round(count * size), 1))]
    rng.shuffle(plan)
    return plan


def run(folder: Path, seed: int, size: float, confined: bool) -> int:
    rng, site, evidence, done = random.Random(seed), Site(folder, confined), Evidence(), threading.Event()
    site.start()
    chaos, plan, start = Chaos(site, rng), fault_plan(rng, size), time.monotonic()
    half, faults_s = len(plan) // 2, FAULTS_S * size
    with ThreadPoolExecutor(4) as pool, contextlib.ExitStack() as stack:
        clients = {
            name: stack.enter_context(bidwire.Client(address, patience_s=PATIENCE_S))
            for name, address in site.addresses.items()
        }
        stack.callback(done.set)
        admin, submitting_s = clients["owner"], (faults_s + PARTITION_S + FULL_STORE_S) * 0.9
        submitting = [
            pool.submit(submit_steadily, clients[name], jobs, submitting_s, evidence)
            for name, jobs in plans(folder, site.ledger, size).items()
        ]
        fetching = pool.submit(fetch_saves, admin, folder / "saves", evidence, done)
        chaos.storm(plan[:half], faults_s / 2)
        chaos.partition()
        chaos.storm(plan[half:], faults_s / 2)
        chaos.fill_store()
        started = site.ledger.read_bytes().count(b" start ")
        for each in submitting:
            each.result()
        for _ in range(PATIENCE_S // _LOOK_S):
            chaos.restart_crashed()
            with contextlib.suppress(TimeoutError):
                admin.wait_many(evidence.acknowledged, _LOOK_S)
                break
        else:
            print(f"jobs were still unfinished {PATIENCE_S} s after the last fault")
        elapsed_s = time.monotonic() - start
        done.set()
        fetching.result()
        chaos.restart_crashed()
        evidence.read_ledger(site.ledger)
        evidence.full_times = {agent.name: agent.full_times for agent in site.agents}
        faults, figures = audit(clients, evidence, folder / "results")
    faults = chaos.crashes + faults
    losses = sum(len(requester.logged("node lost")) for requester in site.requesters)
    print(f"{chaos.dealt.total()} faults:", ", ".join(f"{n} {k}" for k, n in sorted(chaos.dealt.items())))
    print(f"{len(site.epochs())} leaders in turn; nodes were declared lost {losses} times")
    print(f"{started:,} runs had started when the last fault ended, and all was over after {elapsed_s:.0f} s")
    print(*(f"{count:7,} {what}" for what, count in figures.items()), sep="\n")
    (folder / "violations.log").write_text("".join(f"{fault}\n" for fault in faults))
    print(f"{len(faults)} violations", *(fault[:300] for fault in faults[:20]), sep="\n")
    return int(bool(faults))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--size", type=float, default=1, help="a factor for the jobs and the faults")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes too")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not 0 < args.size <= 4:
        parser.error("--size must be above 0, and 4 at most, which is what its disks hold")
    if args.inside:
        return run(args.inside, args.seed, args.size, args.confined)
    if missing := [tool for tool in ("unshare", "nsenter", "mount", "ip") if not shutil.which(tool)]:
        parser.error(f"it needs {', '.join(missing)} on PATH: install util-linux and iproute2")
    subprocess.run([find_server(), "-v"], check=True)
    folder = tempfile.mkdtemp(prefix="bidwire-chaos-")
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    as_root = ["--map-root-user"] if os.geteuid() else []
    inside = [sys.executable, "-uP", os.path.abspath(__file__), *sys.argv[1:], f"--inside={folder}"]
    inside += [] if as_root else ["--confined"]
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
