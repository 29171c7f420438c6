"""`bidwire requester`: run a requester in the foreground."""

from functools import partial
from pathlib import Path

import click
from msgspec.structs import replace

from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.flags.daemon import requester_flags
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.runtime.daemon_log import LogFormat, configure_logging, log
from bidwire_shared.runtime.host_id import user_name
from bidwire_shared.version import VERSION


@click.command()
@requester_flags
@cluster_flags
def requester(
    config: Path | None,
    metrics_port: int | None,
    metrics_host: str,
    log_format: LogFormat,
    url: str | None,
    credentials: str | None,
    prefix: str | None,
) -> None:
    """Run a requester in the foreground: it keeps the queue and holds the auctions.

    Its state is in the JetStream of the NATS that it connects to. Stopping it stops no task.

    \b
    Example:
      bidwire requester --url nats://10.0.0.5:4222 --config requester.toml
    """
    from bidwire.home.folder import up_folder
    from bidwire.local.access.daemon_address import requester_address
    from bidwire.up.plan import read_plan
    from bidwire_requester.server.config_file import load_config, with_secrets_key

    settings = load_config(config)
    address, issuer = requester_address(url, credentials, prefix)
    settings = with_secrets_key(settings, up_folder() / "secrets.key")
    if issuer:
        settings = replace(settings, store_folder=issuer.server_folder)
    owner = issuer.access_list().builtin.owner_name if issuer else user_name()
    settings = replace(settings, owner=settings.owner or subject_id(owner))

    from bidwire_requester.server.service import serve
    from bidwire_shared.runtime.daemon import run_daemon

    configure_logging(log_format)
    ready = partial(log.info, "requester ready", url=str(address), prefix=address.prefix, version=VERSION)
    metrics = (metrics_host, metrics_port) if metrics_port else None
    plan = read_plan(up_folder()) if issuer else None
    own_node = plan.node_name if plan else None
    run_daemon(partial(serve, address, settings, ready, issuer, metrics, own_node=own_node))
    log.info("requester stopped")
