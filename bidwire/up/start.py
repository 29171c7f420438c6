"""Start the lasting cluster of this machine: NATS, a requester and a node."""

import asyncio
import contextlib
import ipaddress
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bidwire.client.async_client import AsyncClient
from bidwire.home import tokens
from bidwire.home.discovery import joined_cluster, named_url, record_cluster, record_path, recorded_cluster
from bidwire.home.folder import home, private_folder, up_folder
from bidwire.local.access.access_list import AccessList
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.nats import listening, nats_server
from bidwire.local.nats.output import ServerOutput
from bidwire.local.nats.programs import lasting_server
from bidwire.up.last_flags import LastFlags, last_up_flags, up_path, write_flags
from bidwire.up.ownership import Lock, end_process, end_servers, leftovers
from bidwire.up.plan import VERSION, Child, Plan, read_plan, write_plan
from bidwire.up.spare_space import make_room
from bidwire.up.supervisor import Process
from bidwire_node.keeper import link
from bidwire_node.settings import NodeSettings
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.subjects import DEFAULT_PREFIX, Subjects
from bidwire_shared.runtime.daemon_log import LogFormat
from bidwire_shared.transport.address import Address, is_loopback
from bidwire_shared.transport.credentials import VARIABLE

_READY_S = 180.0
_LOOKS, _LOOK_S = 20, 0.01
_LAST_WORDS_BYTES = 4000


@dataclass(frozen=True)
class UpOptions:
    """A `port` of 0 is any, and None prefers the usual one. Without `node`, none is started.

    One that is `lasting` stays known when it stops. `flags` are stored once the cluster is up.
    """

    detached: bool
    lasting: bool
    port: int | None
    listen: str | None
    requester_arguments: list[str]
    log_format: LogFormat
    node: NodeSettings | None
    node_arguments: list[str]
    flags: LastFlags
    reset: bool


@dataclass(frozen=True)
class Started:
    public_url: str
    folder: Path
    log: str | None
    warnings: list[str]
    lock: Lock
    processes: list[Process]


def start_cluster(options: UpOptions, stops: set[signal.Signals]) -> Started:
    """Return once the cluster takes jobs. An error, or one of the held `stops`, leaves nothing running."""
    folder = up_folder()
    issuer = LocalIssuer(folder)
    before = issuer.stored_access_list()
    # Under another prefix, the cluster would have none of its jobs.
    last_prefix = before.prefix if before and not options.reset else DEFAULT_PREFIX
    prefix = Subjects(os.environ.get("BIDWIRE_PREFIX") or last_prefix).prefix
    ip = nats_server.HOST if options.listen is None else listening.resolve(options.listen)
    program = lasting_server(on_network=not is_loopback(ip))
    if options.node:
        link.make_room(options.node.state_dir)
    lock = _claim(folder)
    if not up_path().exists():
        write_flags(up_path(), last_up_flags())  # They may be in the plan that is about to be replaced.
    earlier = read_plan(folder)
    for leftover in leftovers(folder, earlier) if earlier else []:
        end_process(leftover)
    end_servers(folder)

    port = listening.choose_port(ip, options.port, earlier.port if earlier else None)
    url, public_url = listening.urls(options.listen, ip, port)
    # At a boot the network may have no address yet, and tokens must not name loopback from then on.
    if before and before.url == url == public_url and ipaddress.ip_address(ip).is_unspecified:
        public_url = before.public_url
    access = issuer.prepare(url, public_url, prefix)
    if options.node:
        issuer.add_member("node", options.node.name)  # Now, it takes no reload.
    address = access.address(access.builtin.owner)
    warnings = list(_warnings(before, access))
    log = str(folder / "up.log") if options.detached else None
    server = nats_server.server_command(program, folder / "nats", port, True, issuer.config_path, ip)
    plan = Plan(
        VERSION,
        port,
        options.log_format,
        [Child("nats-server", server, str(folder / "nats.log")), *_daemons(options, address, log)],
        node_name=options.node.name if options.node else None,
        node_state_dir=str(options.node.state_dir) if options.node else None,
        # A cluster that a shutdown stopped stays known, so that no job runs elsewhere by surprise.
        remove_on_stop=[] if options.lasting else [str(record_path())],
    )
    write_plan(folder, plan)

    os.environ["BIDWIRE_HOME"] = str(home())
    _drop_other_credentials()
    processes = [Process(child, folder) for child in plan.children]
    processes[0].output = ServerOutput(str(folder / "nats.log"))
    with _watching(processes, stops) as check:
        began = time.monotonic()
        processes[0].start()
        while nats_server.listening_port(folder / "nats") is None:
            check()
            time.sleep(_pause_s(began, 0.005))
        for process in processes[1:]:
            process.start()
        asyncio.run(_wait_until_served(address, options.node.name if options.node else None, check))
        write_flags(up_path(), options.flags)
        record_cluster(address)
    return Started(access.public_url, folder, log, warnings, lock, processes)


def _claim(folder: Path) -> Lock:
    known = recorded_cluster()
    try:
        lock = Lock(private_folder(folder))
    except OSError as error:
        raise ClusterError(f"cannot use {folder}: {error.strerror}. Check BIDWIRE_HOME") from None
    # A look at the lock by `restart` holds it for an instant.
    for _ in range(_LOOKS):
        if lock.take():
            break
        time.sleep(_LOOK_S)
    else:
        raise ClusterError(
            f"a cluster is already {f'up at {known}' if known else 'starting'} for {home()}:"
            " stop it with `bidwire down`, or set another BIDWIRE_HOME for a second one",
            "already_up",
        )
    if not make_room(folder):
        raise ClusterError(
            f"the disk of {home()} is full: free at least 2MiB of it, and run `bidwire up` again. Remove"
            f" nothing from {folder / 'nats'}, which has the jobs. Tasks' files are in {home() / 'nodes'}",
            "disk_full",
        )
    lock.sign()
    return lock


def _warnings(before: AccessList | None, access: AccessList) -> Iterator[str]:
    if before and any(member.invited for member in before.members):
        if before.public_url != access.public_url:
            yield (
                f"the tokens made so far name {before.public_url}, where the cluster was last up:"
                " go back to that --listen and --port, or pass on what `bidwire invite` prints now"
            )
        elif (before.prefix, before.authority) != (access.prefix, access.authority):
            yield "the prefix or the authority has changed: pass on what `bidwire invite` prints now"
    if named_url(None) and not Address(access.url).is_at(named_url(None)):
        yield "BIDWIRE_URL names another cluster, and commands will use that one until it is unset"
    elif names := _credential_variables():
        yield f"commands will use the credentials in {names[0]}, and not this cluster's, until it is unset"
    elif joined := joined_cluster():
        yield f"commands use this cluster, and not the one at {joined} that you joined, until `bidwire down`"


def _credential_variables() -> list[str]:
    ours = ("BIDWIRE_CREDENTIALS", tokens.VARIABLE, VARIABLE)
    return [
        n for n, value in os.environ.items() if value and n.startswith(ours) and n != "BIDWIRE_NATS_SERVER"
    ]


def _drop_other_credentials() -> None:
    """With none given, the daemons take their own from this cluster's access list."""
    for name in (*_credential_variables(), "BIDWIRE_NODE_JOIN"):
        os.environ.pop(name, None)


def _daemons(options: UpOptions, address: Address, log: str | None) -> list[Child]:
    def daemon(name: str, *more: str) -> Child:
        flags = [f"--url={address.url}", f"--prefix={address.prefix}", f"--log-format={options.log_format}"]
        return Child(name, [sys.executable, "-P", "-m", "bidwire", name, *flags, *more], log)

    requester = daemon("requester", *options.requester_arguments)
    return [requester, daemon("node", "--managed", *options.node_arguments)] if options.node else [requester]


@contextlib.contextmanager
def _watching(processes: list[Process], stops: set[signal.Signals]) -> Iterator[Callable[[], None]]:
    """Give a check that raises once starting has failed, and stop the children on any error."""
    deadline = time.monotonic() + _READY_S
    logs = {process.child.log for process in processes if process.child.log}
    log_starts = {log: os.path.getsize(log) if os.path.exists(log) else 0 for log in logs}

    def check() -> None:
        if signal.sigpending() & stops:
            raise KeyboardInterrupt
        for process in processes:
            ending = process.ending()
            if not ending and process.output and process.output.has_failed:
                ending = "could not write to its disk, which may be full,"
            if ending:
                name, log = process.child.name, process.child.log
                said = f": {_last_words(log, log_starts[log])} (see {log})" if log else ""
                raise ClusterError(f"the {name} {ending} while starting{said}", "start_failed")
        if time.monotonic() > deadline:
            raise ClusterError(
                f"the cluster was not ready after {_READY_S:g}s: see {' and '.join(sorted(logs))}",
                "start_failed",
            )

    try:
        yield check
    except BaseException:
        for process in reversed(processes):
            process.stop()
        raise


def _last_words(log: str, start: int) -> str:
    with open(log, "a+b") as file:
        file.seek(max(start, os.path.getsize(log) - _LAST_WORDS_BYTES))
        lines = file.read().decode(errors="replace").splitlines() or ["it said nothing"]
    mark = "bidwire: error: "
    return next((line.removeprefix(mark) for line in lines if line.startswith(mark)), lines[-1])


async def _wait_until_served(address: Address, node: str | None, check: Callable[[], None]) -> None:
    began = time.monotonic()
    async with AsyncClient(address, patience_s=0) as client:
        while True:
            check()
            with contextlib.suppress(ClusterError):
                views = await client.nodes()
                if node is None or any(view.name == node and view.connected for view in views):
                    return
            await asyncio.sleep(_pause_s(began, 0.02))


def _pause_s(began: float, least_s: float) -> float:
    """On a slow or busy machine, asking often would take the processor from those that are starting."""
    return min(max((time.monotonic() - began) / 20, least_s), 1.0)
