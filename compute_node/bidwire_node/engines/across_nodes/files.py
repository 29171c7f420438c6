"""Writes a member's files: the list of hosts, and for `only_rank_0` the program that stands in for ssh."""

import json
import os
import pwd
import shlex
import sys
from importlib import resources
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.engines.across_nodes.variables import CONTAINER_FOLDER, HOSTFILE, MPI_HOSTFILE, RSH
from bidwire_node.engines.task_defaults import cores
from bidwire_node.events import Launch
from bidwire_node.keeper.protocol import Spawn
from bidwire_shared.model.job import JobSpec

_RSH = """#!/bin/sh
for python in %(pythons)s; do
  "$python" -I -S -c 'import ssl' 2>/dev/null && exec "$python" -I -S %(script)s "$@"
done
echo "bidwire: --only-rank-0 needs python3 with its ssl module: add it to the image or the PATH" >&2
exit 127
"""
# mpirun starts the others in a folder of the same name as its own, which version 4 takes from PWD and
# version 5 only from a flag. A fresh folder has another name on each node, and this one means the asker's.
_OWN_FOLDER = "/proc/self/cwd"
_MPIRUN = f"""#!/bin/sh
set -f; IFS=:; others=
for folder in $PATH; do [ "$folder" -ef "${{0%/*}}" ] || others=$others:$folder; done
PATH=${{others#:}}; unset IFS
case " $* " in
  *" -wd"* | *" --wd"*) ;;
  *) command -v prterun >/dev/null && set -- --wdir {_OWN_FOLDER} "$@" ;;
esac
PWD={_OWN_FOLDER} exec "${{0##*/}}" "$@"
"""
_MPIRUNS = ("mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.openmpi")


def folder_beside(task_folder: Path | str) -> Path:
    """There it cannot pass for an output."""
    return Path(task_folder).with_name("nodes")


def seen_folder(spec: JobSpec, task_folder: Path | str) -> str:
    return CONTAINER_FOLDER if spec.engine == "container" else str(folder_beside(task_folder))


def as_member(launch: Launch, task_folder: Path) -> Launch:
    """With `only_rank_0`, the other members run a launcher in place of the command."""
    spec = launch.spec
    if not (spec.is_only_rank_0 and launch.grant.rank):
        return launch
    command = "/bin/sh", f"{seen_folder(spec, task_folder)}/bin/{RSH}", "--serve"
    entrypoint = command[:1] if spec.engine == "container" else ()
    spec = replace(
        spec, entrypoint=entrypoint, command=command[len(entrypoint) :], shell=False, only_rank_0=True
    )
    return launch._replace(spec=spec)


def write_files(launch: Launch, task_folder: Path, user: pwd.struct_passwd | None) -> None:
    spec, peers, folder = launch.spec, launch.peers, folder_beside(task_folder)
    assert peers
    slots = spec.resources.gpu_count or cores(spec)
    files = {HOSTFILE: "".join(f"{host} slots={slots}\n" for host in peers.hosts)}
    if spec.is_only_rank_0:
        files |= _launcher_files(launch, seen_folder(spec, task_folder), slots)
    # An image may run as any user. On the node, the folder above then keeps them all out.
    is_open = spec.engine == "container"
    for name in "", "bin", "mpi", *files:
        path = folder / name
        if name in files:
            path.write_text(files[name])
        else:
            path.mkdir(0o700)
        path.chmod(0o755 if is_open else 0o700)
        if user and not is_open:
            os.chown(path, user.pw_uid, user.pw_gid)


def _launcher_files(launch: Launch, seen: str, slots: int) -> dict[str, str]:
    # Most nodes never need its imports.
    from bidwire_node.engines.across_nodes.certificate import key_and_certificate

    peers = launch.peers
    assert peers
    # To Open MPI, nodes that share a machine and so an address would be one.
    is_plain = len(set(peers.hosts)) == len(peers.hosts)
    aliases = [f"rank-{rank}" if rank else "localhost" for rank in range(len(peers.hosts))]
    members = [
        {"names": [str(rank), aliases[rank], node], "host": peers.hosts[rank], "port": peers.ports[rank]}
        for rank, node in enumerate(launch.grant.members)
    ]
    pythons = ["python3"] if launch.spec.engine == "container" else [sys.executable, "python3"]
    script = shlex.quote(f"{seen}/{RSH}.py")
    files = {
        MPI_HOSTFILE: "".join(f"{host} slots={slots}\n" for host in (peers.hosts if is_plain else aliases)),
        "members.json": json.dumps({"rank": launch.grant.rank, "members": members}),
        "members.pem": key_and_certificate(peers.secret),
        f"{RSH}.py": resources.files(__package__).joinpath("rsh.py").read_text(),
        f"bin/{RSH}": _RSH % {"pythons": shlex.join(pythons), "script": script},
    }
    return files | {f"mpi/{name}": _MPIRUN for name in _MPIRUNS}


def with_launcher(order: Spawn, launch: Launch) -> Spawn:
    """Call last, since an environment may bring its own mpirun. A container has one path on every node."""
    spec = launch.spec
    if not (spec.is_only_rank_0 and spec.engine == "process" and order.task_folder and order.cwd):
        return order
    folder = folder_beside(order.task_folder)
    env = order.env | {"PATH": f"{folder}/bin:{order.env['PATH']}", "BIDWIRE_START_FOLDER": order.cwd}
    if order.identity.fresh_folder and os.path.exists(_OWN_FOLDER):
        env["PATH"] = f"{folder}/mpi:{env['PATH']}"
        # A full path passes by the script there.
        env |= {"PWD": _OWN_FOLDER} if os.path.basename(order.argv[0]) in _MPIRUNS else {}
    return replace(order, env=env)
