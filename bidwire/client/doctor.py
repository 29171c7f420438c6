"""What `bidwire doctor` finds: the requester's findings, and how this machine agrees with the head."""

import time
from typing import get_args

from bidwire.client.channel import Channel
from bidwire.home.discovery import OnlyANodeError
from bidwire_shared.errors import BidwireError, ClusterError
from bidwire_shared.model.units import format_duration
from bidwire_shared.protocol import api
from bidwire_shared.protocol.admin_views import MAX_CLOCK_OFFSET_S, SET_CLOCK, Check, Finding, Health
from bidwire_shared.version import VERSION

_UPGRADE = "install the same version on both. After an upgrade of the head, run `bidwire restart` there"


async def diagnose(channel: Channel) -> list[Finding]:
    """In the order of `Check`. A check's "ok" is left out beside its trouble."""
    asked_at = time.time()
    try:
        health = await channel.ask(api.GetHealth(), Health)
    except ClusterError as error:
        return [unreachable(error)]
    except BidwireError:  # It cannot read the request.
        return [Finding("versions", "trouble", f"the head is older than this machine's {VERSION}", _UPGRADE)]
    found = [
        Finding("server", "ok", f"{channel.address} answers, on nats-server {health.server_version}"),
        Finding("clocks", "ok", f"all are within {MAX_CLOCK_OFFSET_S:g}s of the head's"),
        Finding("versions", "ok", f"all run {health.version}"),
        *health.findings,
    ]
    if health.version != VERSION:
        text = f"this machine runs {VERSION}, and the head {health.version}"
        found.append(Finding("versions", "trouble", text, _UPGRADE))
    # The head read its clock at some moment between the question and the answer.
    if (offset_s := max(asked_at - health.time, health.time - time.time())) > MAX_CLOCK_OFFSET_S:
        text = f"this machine's clock is {format_duration(round(offset_s))} from the head's"
        found.append(Finding("clocks", "trouble", text, SET_CLOCK))
    troubled = {finding.check for finding in found if finding.level == "trouble"}
    shown = (finding for finding in found if finding.level != "ok" or finding.check not in troubled)
    return sorted(shown, key=lambda finding: (get_args(Check).index(finding.check), finding.level != "ok"))


def unreachable(error: ClusterError) -> Finding:
    if isinstance(error, OnlyANodeError):
        text = "nothing was checked: this machine is only a node, and a node may not look at the cluster"
        fix = "run `bidwire doctor` on the head or on a client's machine. It checks this node from there"
        return Finding("server", "trouble", text, fix)
    if error.code in ("refused", "forbidden", "untrusted", "no_tls"):
        fix = "ask the cluster's owner for a token, and give it to `bidwire join`"
    else:
        fix = "run `bidwire up --detach` on the head. If it runs, read up/up.log in its BIDWIRE_HOME"
    return Finding("server", "trouble", error.message, fix)
