"""examples/across-nodes on three machines, each with its own address, host name and files.

CI runs plain.py. `make test-torch` runs train.py under torchrun, and Lightning and JAX beside it.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tests.cluster import PATIENCE_S, Cluster, processes_under, until
from tests.package_index import write_files
from tests.places import ROOT

# A virtual environment with torch, lightning and jax.
FRAMEWORKS = os.environ.get("FRAMEWORKS_VENV")
with_frameworks = pytest.mark.skipif(not FRAMEWORKS, reason="`make test-torch` runs it")
# The namespaces are linked to each other and to nothing else.
ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2", "c": "192.0.2.3"}
WAIT_S = 4 * PATIENCE_S

# The first attempt pauses after each save, so that it cannot finish before its node is killed.
SLOW_DOWN = """\
import builtins, os, time
if os.environ.get("BIDWIRE_ATTEMPT") == "1":
    builtins.print = lambda text, real=print, **options: (real(text, **options), time.sleep("loss" in text))
"""
LIGHTNING = """\
import os, lightning, torch
class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return ((self.layer(batch) - 3 * batch) ** 2).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(num_nodes=int(os.environ["BIDWIRE_NODE_COUNT"]), devices=2, accelerator="cpu",
    strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model := Line(), torch.utils.data.DataLoader(torch.linspace(-1, 1, 64)[:, None], 4))
os.write(1, f"worker {trainer.global_rank} has {model.layer.weight.item()}\\n".encode())
"""
JAX = """\
import os, jax
from jax.experimental.multihost_utils import process_allgather
count, rank = (int(os.environ[f"BIDWIRE_NODE_{name}"]) for name in ("COUNT", "RANK"))
jax.distributed.initialize(num_processes=count, process_id=rank, cluster_detection_method="deactivate")
print(f"worker {jax.process_index()} has {process_allgather(jax.numpy.array(rank + 1)).sum()}")
"""


def ip(machine, *commands):
    subprocess.run([*machine.wrapper, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    """`a` is the head, whose own node reaches the cluster over loopback."""
    trial = "unshare -mnu sh -c 'ip link add one type veth peer name two; ip link add lan type bridge'"
    if (tried := subprocess.run(trial, shell=True, capture_output=True, text=True, check=False)).returncode:
        pytest.skip(f"network namespaces are not available: {tried.stderr.strip()}")
    with contextlib.ExitStack() as stack:
        made, folders = {}, {name: tmp_path_factory.mktemp(name) for name in ADDRESSES}
        for name, address in ADDRESSES.items():
            # It ends with its input, so also when this process is killed.
            hiding = "".join(f"mount -t tmpfs none {folders[other]}; " for other in folders if other != name)
            holding = f"set -e; {hiding}hostname machine-{name}; ip link set lo up; echo; exec cat"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen(["unshare", "-mnu", "sh", "-c", holding], **pipes))
            assert holder.stdout.readline()
            machine = made[name] = stack.enter_context(contextlib.closing(Cluster(folders[name])))
            machine.wrapper = ["nsenter", f"--target={holder.pid}", "--mount", "--net", "--uts"]
            machine.wrapper += ["sh", "-c", 'cd "$0"; exec "$@"', machine.work]
            machine.env["PATH"] = f"{FRAMEWORKS or sys.prefix}/bin:{machine.env['PATH']}"
            if name == "a":
                ip(machine, "link add lan-a type bridge")
            else:
                link = f"link add to-{name} master lan-a up type veth peer name lan-{name} netns {holder.pid}"
                ip(made["a"], link)
            ip(machine, f"address add {address}/24 dev lan-{name}", f"link set lan-{name} up")
        head = made["a"]
        (config := head.folder / "requester.toml").write_text('lost_after = "3s"')
        head.cli("up", "--detach", "--listen=0.0.0.0", "--name=a", "--cpu=2", f"--config={config}")
        for name in "bc":
            made[name].token = head.cli("invite", "node", name).stdout.strip()
            start_node(made[name])
        until(lambda: len(head.json("nodes")) == 3, "all nodes")
        shutil.copytree(ROOT / "examples/across-nodes", head.work, dirs_exist_ok=True)
        yield made


def start_node(machine, *flags):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    state = f"--state-dir={machine.folder}/state"
    machine.agent = machine.popen(
        "node", "--reset", "--join", machine.token, "--cpu=2", state, *flags, **quiet
    )


def kill_node(machine):
    """The agent, the keeper and the task, none of which gets to say or save anything."""
    doomed = processes_under(machine.folder)
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)


def is_connected(head, name):
    return any(node["name"] == name and node["connected"] for node in head.json("nodes"))


def test_each_rank_has_the_addresses_and_the_interface_that_lead_to_the_others(machines):
    script = (
        'echo $BIDWIRE_NODE_RANK $BIDWIRE_NODE $MASTER_ADDR $NCCL_SOCKET_IFNAME $(cat "$BIDWIRE_HOSTFILE")'
    )
    lines = sorted(machines["a"].cli("run", "--nodes=3", "--shell", script).stdout.splitlines())
    names = [line.split()[1] for line in lines]
    hosts = " ".join(f"{ADDRESSES[name]} slots=1" for name in names)
    assert lines == [
        f"{rank} {name} {ADDRESSES[names[0]]} lan-{name} {hosts}" for rank, name in enumerate(names)
    ]


@pytest.mark.skipif(not shutil.which("mpicc"), reason="needs Open MPI")
@pytest.mark.parametrize("in_script", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_mpirun_runs_a_ring_with_no_ssh(machines, in_script):
    head = machines["a"]
    (head.work / "bin").mkdir(exist_ok=True)
    subprocess.run(["mpicc", "-o", "bin/ring", "ring.c"], cwd=head.work, check=True)
    script = "cd bin; mpirun --allow-run-as-root --hostfile $BIDWIRE_HOSTFILE ./ring"
    command = (
        ("--only-rank-0", "--shell", script) if in_script else ("mpirun", "--allow-run-as-root", "bin/ring")
    )
    printed = head.cli(
        "run", "--nodes=3", "--cpu=2", "--upload=.", *["--"] * (not in_script), *command
    ).stdout
    assert sorted(re.findall(r"process \d of 6 runs on (\w)", printed)) == list("aabbcc")
    assert "the token came back as 6" in printed


@with_frameworks
@pytest.mark.parametrize(("script", "workers"), [(LIGHTNING, 4), (JAX, 2)], ids=["lightning", "jax"])
def test_a_framework_finds_its_peers_by_its_own_variables(machines, script, workers, request):
    write_files(machines["a"].work, {"framework.py": script})
    if script is JAX:
        # Without GPUs it listens at its host's name, and these machines have no name server.
        for name, machine in machines.items():
            rename = [*machine.wrapper, "hostname"]
            subprocess.check_call([*rename, ADDRESSES[name]])
            request.addfinalizer(partial(subprocess.check_call, [*rename, f"machine-{name}"]))
    flags = "--nodes=2", "--upload=.", "--select=name!=a", "--", "python", "framework.py"
    found = re.findall(r"worker (\d) has (.*)", machines["a"].cli("run", *flags, timeout=WAIT_S).stdout)
    assert sorted(rank for rank, _ in found) == list(map(str, range(workers)))
    assert len({value for _, value in found}) == 1


@with_frameworks
def test_an_eviction_under_torchrun_loses_no_step_though_rank_0_saves_for_long(machines):
    head = machines["a"]
    script = (head.work / "train.py").read_text().replace("    dist.barrier()\n", "")
    slow = script.replace(
        "            save({", '            __import__("time").sleep(5 * stopping.item())\n            save({'
    )
    write_files(head.work, {"slow_saver.py": slow})
    flags = "--nodes=2", "--upload=.", "--checkpoint=checkpoints"
    job = head.submit(*flags, "--", "torchrun", "slow_saver.py", "--steps=1000000", "--save-every=100")
    until(lambda: "loss" in head.cli("logs", job).stdout, "a step", WAIT_S)
    evicted = head.json("status", job)["tasks"][0]["attempts"][0]["members"][1]["node"]
    head.cli("drain", "--evict", evicted)
    resumed = until(
        lambda: re.search(r"at step (\d+)\n", head.cli("logs", job, "--attempt=2").stdout), timeout=WAIT_S
    )
    head.cli("cancel", "--force", job)
    head.cli("resume", evicted)
    assert re.findall(r"step (\d+): loss", head.cli("logs", job, "--attempt=1").stdout)[-1] == resumed[1]


@pytest.mark.slow
def test_a_member_that_cannot_reach_rank_0_names_both_nodes_and_the_address(machines):
    head, wrong = machines["a"], "192.0.2.99"

    def restart(*flags):
        for name in "bc":
            machines[name].agent.terminate()
            machines[name].agent.wait()
            start_node(machines[name], *flags)
        until(lambda: all(is_connected(head, name) for name in "bc"), "the nodes")

    restart("--address", wrong)
    ran = head.cli("run", "--nodes=2", "--select=name!=a", "--", "echo", "started", code=125)
    restart()
    assert re.search(
        rf"([bc]) cannot reach rank 0 on (?!\1)[bc] at {wrong}, port \d+ .*--address", ran.stderr
    )
    assert not ran.stdout


def test_a_run_that_loses_a_node_resumes_on_the_third_and_ends_with_the_same_weights(machines):
    head = machines["a"]
    # These machines have no way to an index, so the packages come with the PATH.
    job_file = (ROOT / "examples" / "across-nodes/job.yaml").read_text()
    write_files(
        head.work, {"job.yaml": re.sub("requirements: .*", "", job_file), "slow/sitecustomize.py": SLOW_DOWN}
    )
    program = ("torchrun", "train.py") if FRAMEWORKS else ("python", "plain.py")
    command = "--checkpoint-every=0.2s", "--", *program, "--steps=1500", "--save-every=50"
    run = head.popen("run", "-f", "job.yaml", "--env=PYTHONPATH=slow", *command)

    def task():
        assert run.poll() in (None, 0), run.communicate()
        status = head.cli("status", "--json", "train-across-nodes", code=None).stdout
        return json.loads(status).get("tasks", [{}])[0] if status else {}

    first = until(lambda: (found := task()).get("checkpoint") and found, "a save", WAIT_S)
    before = [member["node"] for member in first["attempts"][0]["members"]]
    killed = next(name for name in before if name != "a")
    kill_node(machines[killed])
    output, errors = run.communicate(timeout=WAIT_S)
    assert run.returncode == 0, errors

    lost, last = task()["attempts"]
    print(errors, *re.findall(r".*(?:starts|weights).*", output), sep="\n")
    assert (lost["state"], last["state"]) == ("lost", "succeeded")
    assert {member["node"] for member in last["members"]} == ADDRESSES.keys() - {killed}
    starts = [int(step) for step in re.findall(r"starts at step (\d+)", output)]
    assert starts[:2] == [0, 0]
    assert starts[2] == starts[3] > 0
    weights = re.findall(r"weights (\w+)", output)
    assert weights == weights[:1] * 2
    if FRAMEWORKS:
        quiet = head.cli("run", "-f", "job.yaml", *command, timeout=WAIT_S).stdout
        assert re.findall(r"weights (\w+)", quiet) == weights
