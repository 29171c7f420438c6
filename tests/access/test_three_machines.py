"""A head, a node and a client, each with a network namespace and a home of its own."""

import contextlib
import os
import subprocess

import pytest

from tests.cluster import Cluster

# The namespaces have links to the head's and to nothing else.
HEAD = "192.0.2.1"


@pytest.fixture
def machines(tmp_path_factory):
    trial = "unshare --net sh -c 'nsenter --net=/proc/$$/ns/net ip link add one type veth peer name two'"
    if (tried := subprocess.run(trial, shell=True, capture_output=True, text=True, check=False)).returncode:
        pytest.skip(f"network namespaces are not available: {tried.stderr.strip()}")
    with contextlib.ExitStack() as stack:
        made = []
        for _ in range(3):
            # It ends with its input, so also when this process is killed.
            holding = ["unshare", "--net", "sh", "-c", "ip link set lo up; echo; exec cat"]
            holder = stack.enter_context(
                subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert holder.stdout.readline()
            machine = stack.enter_context(contextlib.closing(Cluster(tmp_path_factory.mktemp("machine"))))
            machine.wrapper, machine.pid = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"], holder.pid
            made.append(machine)
        head, *others = made
        for number, other in enumerate(others):
            near, far = (f"192.0.2.{4 * number + end}" for end in (1, 2))
            link = f"link add to{number} type veth peer name eth0 netns {other.pid}"
            ip(head, link, f"address add {near}/30 dev to{number}", f"link set to{number} up")
            ip(other, f"address add {far}/30 dev eth0", "link set eth0 up", f"route add default via {near}")
        yield made


def ip(machine, *commands):
    subprocess.run([*machine.wrapper, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def test_one_up_and_two_joins_run_a_job_over_tls(machines):
    head, worker, laptop = machines
    said = head.cli("up", "--detach", "--no-node", "--listen", "0.0.0.0").stderr
    assert f"up at tls://{HEAD}:4222" in said

    worker.popen("node", "--join", head.cli("invite", "node", "worker").stdout.strip())
    joined = laptop.cli("join", head.cli("invite", "client", "ada").stdout.strip()).stderr
    assert joined == f"bidwire: joined the cluster at tls://{HEAD}:4222 as ada, a client\n"
    ran = laptop.cli("run", "--", "sh", "-c", "echo $BIDWIRE_NODE; readlink /proc/self/ns/net")
    assert ran.stdout.split() == ["worker", os.readlink(f"/proc/{worker.pid}/ns/net")]

    # The node comes back by itself, and the tokens hold, after the head has restarted.
    head.cli("down")
    assert f"up at tls://{HEAD}:4222" in head.cli("up", "--detach").stderr
    assert laptop.cli("run", "--", "echo", "again").stdout == "again\n"
