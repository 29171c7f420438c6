"""A cluster under our systemd units, set up as docs/reference/deployment.md says, with root as its client."""

import json
import shlex

AS_HEAD = "sudo -u bidwire BIDWIRE_HOME=/var/lib/bidwire /opt/bidwire/bin/bidwire"


def start_cluster(vm):
    """Its node may publish to /results."""
    vm.run("""
        useradd --system bidwire
        cp /src/deploy/systemd/bidwire-up.service /etc/systemd/system/
        systemctl enable --now bidwire-up
    """)
    vm.until("test -e /var/lib/bidwire/cluster.json")
    vm.run(f"""
        {AS_HEAD} invite client ada --admin | bidwire join -
        useradd --system --create-home bidwire-task
        {AS_HEAD} invite node gpu-1 |
            install -D -m 600 /dev/stdin /etc/bidwire/node.token
        cp /src/deploy/systemd/bidwire-node.service /etc/systemd/system/
        mkdir /results /etc/systemd/system/bidwire-node.service.d
        printf '[Service]\\nEnvironment=BIDWIRE_NODE_ALLOW_PATH=/results\\n' \\
            >/etc/systemd/system/bidwire-node.service.d/results.conf
        systemctl enable --now bidwire-node
        # Only the owner's files: those of Bidwire must get to the disk by themselves.
        find /etc -type f -newer /etc/hostname -exec sync {{}} +
    """)
    vm.until("bidwire nodes | grep gpu-1")


def submit(vm, flags, script):
    """The job's id."""
    return vm.run(f"bidwire submit {flags} -- sh -c {shlex.quote(script)} 2>/dev/null")


def attempts_at_end(vm, job):
    vm.run(f"bidwire wait {job} || true")
    return json.loads(vm.run(f"bidwire status {job} --json"))["tasks"][0]["attempts"]
