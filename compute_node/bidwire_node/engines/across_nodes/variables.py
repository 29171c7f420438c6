"""The variables by which a member's programs learn their rank and find the others."""

import ipaddress

from bidwire_node.events import Launch, Route

# Where a container sees the member's files.
CONTAINER_FOLDER = "/.bidwire-nodes"
RSH = "bidwire-rsh"
HOSTFILE, MPI_HOSTFILE = "hostfile", "mpi-hostfile"


def own_variables(launch: Launch, folder: str) -> dict[str, str]:
    """Those that the job cannot override. `folder` has the member's files, as the task sees it."""
    own = {
        "BIDWIRE_NODE_RANK": str(launch.grant.rank),
        "BIDWIRE_NODE_COUNT": str(launch.spec.nodes),
        "BIDWIRE_HOSTFILE": f"{folder}/{HOSTFILE}",
    }
    return own | {"BIDWIRE_RSH": f"{folder}/bin/{RSH}"} if launch.spec.is_only_rank_0 else own


def framework_variables(launch: Launch, folder: str) -> dict[str, str]:
    """Defaults, which give way to the node's own settings and to the job's.

    RANK, LOCAL_RANK and WORLD_SIZE are left to the launcher: Lightning starts no workers if it finds them.
    """
    spec, route, peers = launch.spec, launch.route, launch.peers
    assert route
    assert peers
    rank, count, address = str(launch.grant.rank), str(spec.nodes), route.rank_0
    port = str(peers.ports[0])
    env = {
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "NODE_RANK": rank,
        # torchrun reads each of its options from one of these, and ignores MASTER_ADDR.
        "PET_NNODES": count,
        "PET_NODE_RANK": rank,
        "PET_NPROC_PER_NODE": str(spec.resources.gpu_count or 1),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
        "JAX_COORDINATOR_ADDRESS": f"[{address}]:{port}" if ":" in address else f"{address}:{port}",
    }
    if route.interface:
        env["GLOO_SOCKET_IFNAME"] = route.interface
        # To NCCL, a plain name is a prefix.
        env["NCCL_SOCKET_IFNAME"] = "=" * route.is_prefix + route.interface
    return env | _open_mpi_variables(folder, route) if spec.is_only_rank_0 else env


def _open_mpi_variables(folder: str, route: Route) -> dict[str, str]:
    """Version 4 reads OMPI_MCA_*, and the launcher of version 5 PRTE_MCA_*."""
    # Each node looks for the agent, which only in a container has the same path on all.
    agent = f"{folder}/bin/{RSH}" if folder == CONTAINER_FOLDER else RSH
    hostfile = f"{folder}/{MPI_HOSTFILE}"
    env = {
        "OMPI_MCA_plm_rsh_agent": agent,
        "PRTE_MCA_plm_ssh_agent": agent,
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "PRTE_MCA_prte_default_hostfile": hostfile,
        # Rank 0 starts all the others, so that a failure reaches its log.
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        # Its daemons stay the launcher's children, and their errors reach the log.
        "OMPI_MCA_orte_leave_session_attached": "1",
        "PRTE_MCA_prte_leave_session_attached": "1",
        # Or every task on a node would be bound to the same first cores.
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }
    if ipaddress.ip_address(route.rank_0).is_loopback and route.interface:
        # All members are on this machine, and Open MPI passes over loopback unless it is told.
        env["OMPI_MCA_btl_tcp_if_include"] = route.interface
        # It would give their shared memory the same names.
        env["OMPI_MCA_btl"] = "self,tcp"
        # Their names in its hostfile are made up.
        env["OMPI_MCA_if_base_do_not_resolve"] = "1"
    return env
