"""Real agents and tasks on a stand-in for NVIDIA's library: indices, modes, limits and faults."""

import os
from unittest import mock

import psutil
import pynvml
import pytest

from bidwire_node.hardware.gpus.outside import sees_host_pids
from tests.cluster import until
from tests.compute_node.hardware.fake_nvml import Card, Driver
from tests.e2e.scene import Held, attempts, finish, is_gone, node
from tests.podman import IMAGE, podman  # noqa: F401

GIB = 2**30


class Machine:
    """Tasks choose a card by its model, so that the tests do not meet."""

    def __init__(self, cluster, cards, *flags, env=None):
        self.cluster, self.driver = cluster, Driver(cluster.folder / "driver", cards)
        self._env = self.driver.env | (env or {})
        requester = cluster.start_requester(wait=False)
        with mock.patch.dict(cluster.env, self._env):
            self.agent = cluster.add_node("a", "--cpu", 32, "--memory", "8GiB", *flags)
        requester.wait_ready()
        until(lambda: self.driver.is_heard_by(self.agent.process.pid))

    def start_again(self):
        with mock.patch.dict(self.cluster.env, self._env):
            self.agent.start()
        until(lambda: self.driver.is_heard_by(self.agent.process.pid))

    def card(self, uuid):
        return next(card for card in self.driver.cards if card.uuid == uuid)

    def change(self, uuid, **state):
        vars(self.card(uuid)).update(state)
        self.driver.save()

    def xid(self, uuid, number):
        self.card(uuid).xid(number)
        self.driver.save()

    def withheld(self, uuid):
        return next(gpu["withheld"] for gpu in node(self.cluster, "a")["gpus"] if gpu["id"] == uuid)

    def hold(self, model, share, *flags, code=0):
        return Held(self.cluster, "--gpu-model", model, "--gpu", share, *flags, code=code).started()

    def gpus_of(self, job):
        return [attempt["gpus"][0]["id"] for attempt in attempts(self.cluster, job.id)]

    def has_looked(self):
        """Wait until the agent has judged all that was saved so far."""
        self.change("GPU-probe-0", mode=pynvml.NVML_COMPUTEMODE_PROHIBITED)
        until(lambda: self.withheld("GPU-probe-0"))
        self.change("GPU-probe-0", mode=pynvml.NVML_COMPUTEMODE_DEFAULT)
        until(lambda: not self.withheld("GPU-probe-0"))

    def states(self, job):
        job.release()
        return [state for _, state in finish(self.cluster, job.id)]


def cards(**counts):
    return [
        Card(f"GPU-{model}-{n}", model, ecc_errors=0) for model, count in counts.items() for n in range(count)
    ]


@pytest.fixture(scope="module")
def machine(module_cluster):
    found = cards(
        probe=1, plain=2, share=1, crowd=1, stranger=1, again=1, idle=1, xid=3, late=2, once=2, desk=2
    )
    found.append(Card("GPU-solo", "solo", mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS))
    found.append(Card("GPU-gb10", "NVIDIA GB10", total=None))
    return Machine(module_cluster, found)


def test_a_task_gets_indices_and_the_uuids_beside_them(machine):
    names = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "BIDWIRE_GPU_IDS"
    printed = machine.cluster.cli("run", "--gpu", 2, "--gpu-model", "plain", "--", "printenv", *names)
    assert printed.stdout.split() == ["1,2", "PCI_BUS_ID", "GPU-plain-0,GPU-plain-1"]


@pytest.mark.slow
def test_a_task_is_not_idle_while_it_has_a_process_on_its_gpu(machine):
    job = machine.hold("idle", 1, "--idle-timeout", "4s")
    machine.change("GPU-idle-0", compute={job.pids[0]: GIB})
    without = Held(machine.cluster, "--idle-timeout", "6s")
    assert finish(machine.cluster, without.id) == [("a", "failed")]
    assert not is_gone(job.pids[0])
    machine.change("GPU-idle-0", compute={})
    assert finish(machine.cluster, job.id) == [("a", "failed")]


def test_a_share_takes_all_of_an_exclusive_card(machine):
    job = machine.hold("solo", 0.25)
    assert attempts(machine.cluster, job.id)[0]["gpus"] == [{"id": "GPU-solo", "gpu_milli": 1000}]
    assert machine.states(job) == ["succeeded"]


def test_a_unified_cards_memory_is_not_given_out_twice(machine):
    cluster = machine.cluster
    on_gpu = Held(cluster, "--gpu-model", "GB10", "--gpu-memory", "6GiB").started()
    on_cpu = Held(cluster, "--memory", "4GiB")
    until(lambda: "too little memory" in cluster.cli("why", on_cpu.id).stdout)
    assert not on_cpu.pids
    assert machine.states(on_gpu) == ["succeeded"]
    on_cpu.started()
    assert machine.states(machine.hold("GB10", 1)) == machine.states(on_cpu) == ["succeeded"]


def test_a_task_over_its_share_is_stopped_once_it_has_a_neighbour(machine):
    greedy = machine.hold("share", 0.25)
    machine.change("GPU-share-0", compute={greedy.pids[0]: 9 * GIB})
    machine.has_looked()
    assert not is_gone(greedy.pids[0])
    modest = machine.hold("share", 0.5)
    machine.change("GPU-share-0", compute={greedy.pids[0]: 9 * GIB, modest.pids[0]: 7 * GIB})
    assert finish(machine.cluster, greedy.id) == [("a", "failed")]
    [attempt] = attempts(machine.cluster, greedy.id)
    assert attempt["exit_code"] == 137
    assert attempt["error"].endswith("ask for --gpu-memory 10GiB or --gpu 0.63")
    assert machine.states(modest) == ["succeeded"]


def test_a_task_that_its_neighbour_crowded_out_runs_again(machine):
    greedy, victim = machine.hold("crowd", 0.5), machine.hold("crowd", 0.5, code=1)
    machine.change("GPU-crowd-0", compute={greedy.pids[0]: 16 * GIB})
    victim.release()
    # Its second failure is its own.
    assert machine.states(victim) == ["failed", "failed"]
    assert "more than its share" in attempts(machine.cluster, victim.id)[0]["error"]


@pytest.mark.skipif(not sees_host_pids(), reason="in a container, a stranger's pid may be a task's")
def test_a_strangers_memory_stops_no_task_but_withholds_the_rest_of_the_card(machine):
    one, other = machine.hold("stranger", 0.25), machine.hold("stranger", 0.25)
    machine.change("GPU-stranger-0", compute={one.pids[0]: None, other.pids[0]: 4 * GIB})
    machine.has_looked()
    assert not machine.withheld("GPU-stranger-0")
    machine.change("GPU-stranger-0", compute={one.pids[0]: None, os.getpid(): 12 * GIB})
    assert "outside Bidwire" in until(lambda: machine.withheld("GPU-stranger-0"))
    assert machine.states(one) == machine.states(other) == ["succeeded"]


@pytest.mark.skipif(not sees_host_pids(), reason="in a container, a stranger's pid may be a task's")
def test_a_preemptible_task_leaves_a_card_that_a_stranger_starts_using(machine):
    job = machine.hold("desk", 1, "--preemptible")
    [first] = machine.gpus_of(job)
    machine.change(first, compute={job.pids[0]: 8 * GIB})
    machine.has_looked()
    assert not machine.withheld(first)
    machine.change(first, compute={job.pids[0]: 8 * GIB, os.getpid(): GIB})
    assert machine.gpus_of(job.started(2))[1] != first
    assert machine.states(job) == ["preempted", "succeeded"]
    assert "preempted for a user of its GPU outside Bidwire" in machine.cluster.cli("status", job.id).stdout


def test_a_fatal_xid_moves_a_task_at_no_cost_and_an_applications_does_not(machine):
    job = machine.hold("xid", 1)
    [first] = machine.gpus_of(job)
    machine.xid(first, 31)
    machine.has_looked()
    assert not machine.withheld(first) and len(job.pids) == 1
    machine.xid(first, 79)
    second = machine.gpus_of(job.started(2))[1]
    machine.change(second, ecc_errors=1)
    assert machine.states(job.started(3)) == ["failed", "failed", "succeeded"]
    assert len(set(machine.gpus_of(job))) == 3
    assert "Xid 79" in machine.withheld(first) and "ECC" in machine.withheld(second)
    assert "Xid 79" in attempts(machine.cluster, job.id)[0]["error"]


def test_a_task_that_dies_just_before_the_error_shows_runs_again(machine):
    job = machine.hold("late", 1)
    [first] = machine.gpus_of(job)
    psutil.Process(job.pids[0]).terminate()
    until(lambda: is_gone(job.pids[0]))
    machine.xid(first, 48)
    assert machine.states(job) == ["failed", "succeeded"]


def test_a_job_that_must_not_run_twice_fails_with_its_gpu(machine):
    job = machine.hold("once", 1, "--on-lost", "fail")
    machine.xid(machine.gpus_of(job)[0], 79)
    assert finish(machine.cluster, job.id) == [("a", "failed")]


def test_the_limit_a_verdict_and_a_rest_outlive_the_agent(machine):
    cluster, stopping, gate = (
        machine.cluster,
        machine.cluster.work / "stopping",
        machine.cluster.work / "gate",
    )
    script = f"trap 'touch {stopping}' TERM; echo $$ > pid; until [ -e {gate} ]; do sleep 0.1; done"
    flags = "--gpu-model", "again", "--gpu", 0.5, "--kill-grace", "5m"
    greedy, modest = cluster.submit(*flags, "--", "sh", "-c", script), machine.hold("again", 0.5)
    pid = int(until(lambda: (cluster.work / "pid").exists() and (cluster.work / "pid").read_text()))
    machine.xid("GPU-plain-1", 74)
    machine.has_looked()
    machine.agent.kill()
    machine.change("GPU-again-0", compute={pid: 9 * GIB})
    machine.start_again()
    until(stopping.exists)
    machine.agent.kill()
    gate.touch()
    until(lambda: is_gone(pid))
    machine.start_again()
    assert finish(cluster, greedy) == [("a", "failed")]
    assert "out of GPU memory" in attempts(cluster, greedy)[0]["error"]
    assert "Xid 74" in machine.withheld("GPU-plain-1")
    assert machine.states(modest) == ["succeeded"]


def test_a_container_over_its_share_is_stopped(cluster, podman):  # noqa: F811
    # The runtime has no GPU to pass, so this one passes /dev/null under a GPU's name.
    client = cluster.folder / podman.client
    client.write_text(
        "#!/bin/sh\nfor word; do shift\n"
        "case $word in --device=nvidia*|--gpus=*) word=--device=/dev/null:/dev/nvidia0;; esac\n"
        f'set -- "$@" "$word"; done\nexec {podman.client} "$@"\n'
    )
    client.chmod(0o755)
    flags = "--engine", "process,container", "--container-runtime", client
    machine = Machine(cluster, cards(probe=1, share=1), *flags, env=podman.env)
    script = "echo $CUDA_VISIBLE_DEVICES $BIDWIRE_GPU_IDS; exec sleep 4711"
    flags = "--gpu-model", "share", "--gpu", 0.5, "--image", IMAGE, "--kill-grace", "0s"
    greedy, modest = cluster.submit(*flags, "--", "sh", "-c", script), machine.hold("share", 0.5)
    assert until(lambda: cluster.cli("logs", greedy).stdout).split() == ["0", "GPU-share-0"]
    [name] = podman.containers(greedy)
    pid = int(podman("container", "inspect", "--format={{.State.Pid}}", name))
    machine.change("GPU-share-0", compute={pid: 9 * GIB, modest.pids[0]: GIB})
    assert finish(cluster, greedy) == [("a", "failed")]
    assert "out of GPU memory" in attempts(cluster, greedy)[0]["error"]
    assert machine.states(modest) == ["succeeded"]
