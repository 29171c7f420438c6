"""Times how long a cluster at its default settings runs no new job after it loses its leader.

    python benchmarks/failover.py [--rounds N]

Three NATS servers, a journal of three replicas, two requesters and a node. The clock runs from the
signal until a job submitted just after it has succeeded. It exits with 1 if that took over 20 s.
"""

import argparse
import contextlib
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import bidwire
from bidwire.local.nats.nats_server import HOST, url_of
from bidwire.local.nats.programs import find_server
from tests.cluster import Cluster, Daemon, until
from tests.nats_cluster import Accounts, CustomServer, NatsCluster, free_ports

TARGET_S = 20


def three_servers(folder: Path, accounts: Accounts, stack: contextlib.ExitStack) -> NatsCluster:
    ports, servers = free_ports(3), {}
    routes = ", ".join(f'"{url_of(port)}"' for port in ports)
    for port in ports:
        name, cluster = f"s{port}", f'cluster {{ name: c, listen: "{HOST}:{port}", routes: [{routes}] }}'
        servers[name] = CustomServer(folder / name, f"server_name: {name}\n{cluster}\n{accounts.settings}")
        stack.callback(servers[name].kill)
        servers[name].start()
    return NatsCluster(servers)


def close_quietly(cluster: Cluster) -> None:
    with contextlib.redirect_stdout(None):
        cluster.close()


def fail_over(client: bidwire.Client, leader: Daemon, number: signal.Signals) -> float:
    """The seconds without service. The old leader is the standby afterwards."""
    standbys = leader.log.count("standing by")
    leader.process.send_signal(number)
    start = time.monotonic()
    status = client.submit(["true"]).wait(120)
    seconds = time.monotonic() - start
    assert status.state == "succeeded", status
    if number == signal.SIGKILL:
        leader.process.wait()
        leader.launch()
    else:
        leader.process.send_signal(signal.SIGCONT)
    until(lambda: leader.log.count("standing by") > standbys, "the old leader to stand by")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 101), metavar="N")
    rounds, worst_s = parser.parse_args().rounds, 0.0
    subprocess.run([find_server(), "-v"], check=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bidwire-failover-")))
        cluster = Cluster(folder)
        stack.callback(close_quietly, cluster)
        accounts = Accounts(folder, ["a"])
        servers = three_servers(folder, accounts, stack)
        # With a server of ours in that place, the cluster starts none of its own.
        url, cluster.nats = servers.url, next(iter(servers.servers.values()))
        leader = cluster.start_requester("replicas = 3", *accounts.flags(url, "requester"))
        standby = cluster.start_requester("replicas = 3", *accounts.flags(url, "requester"), wait=False)
        cluster.add_node("a", *accounts.flags(url, "a"))
        until(lambda: "standing by" in standby.log, "the standby")
        client = stack.enter_context(bidwire.Client(accounts.owner(url), patience_s=60))
        for number in signal.SIGKILL, signal.SIGSTOP:
            times = []
            for _ in range(rounds):
                client.submit(["true"]).wait(60)
                times.append(fail_over(client, leader, number))
                leader, standby = standby, leader
            print(f"{number.name}: median {statistics.median(times):.1f} s, worst {max(times):.1f} s")
            worst_s = max(worst_s, *times)
    return int(worst_s > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
