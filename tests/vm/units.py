"""A head and a node that root has given to systemd with `install-service`, with root as their client."""

import json
import shlex

AS_HEAD = "sudo -u bidwire BIDWIRE_HOME=/var/lib/bidwire /opt/bidwire/bin/bidwire"
AS_NODE = "BIDWIRE_HOME=/var/lib/bidwire-node bidwire"


def start_cluster(vm):
    """Its node may publish to /results. It trusts the client, so that the tests see its tasks' /tmp."""
    vm.run(f"""
        useradd --system bidwire
        install -d -o bidwire -m 711 /var/lib/bidwire
        {AS_HEAD} up --detach --no-node --listen 0.0.0.0
        BIDWIRE_HOME=/var/lib/bidwire bidwire install-service
        {AS_HEAD} invite client ada --admin | bidwire join -
        useradd --system --create-home bidwire-task
        install -d -o bidwire-task /results
        sync
        {AS_HEAD} invite node gpu-1 >/root/token
        {AS_NODE} node --join /root/token --run-as bidwire-task --allow-path /results --trust ada \\
            </dev/null &>/root/node.log &
    """)
    vm.until("ls /var/lib/bidwire-node/node-flags/*.pid")
    vm.run(f"""
        {AS_NODE} install-service
        # Only the owner's files: those of Bidwire must get to the disk by themselves.
        find /etc -type f -newer /etc/hostname -exec sync {{}} +
    """)


def submit(vm, flags, script):
    """The job's id."""
    return vm.run(f"bidwire submit {flags} -- sh -c {shlex.quote(script)} 2>/dev/null")


def attempts_at_end(vm, job):
    vm.run(f"bidwire wait {job} || true")
    return json.loads(vm.run(f"bidwire status {job} --json"))["tasks"][0]["attempts"]
