"""One post of a job's end, in a form that both Slack's and ntfy's hooks take."""

import html
import ssl
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import msgspec
import urllib3

from bidwire_requester.state.entities import Notice, overall_state
from bidwire_shared.model.units import format_duration
from bidwire_shared.model.webhook import Webhook
from bidwire_shared.version import VERSION

_TIMEOUT_S = 10.0
_PASSING = (408, 425, 429)
# Without these, ntfy would show the JSON itself. Other servers ignore them.
_FOR_NTFY = {"X-Template": "yes", "X-Message": "{{.message}}"}


class Outcome(NamedTuple):
    """Without an `error`, it arrived. One that `may_pass` is worth another try, after `wait_s` at least."""

    error: str = ""
    may_pass: bool = False
    wait_s: float = 0.0


def body_of(notice: Notice) -> bytes:
    """It has only what every client may see of a job, since a channel has other readers than its owner."""
    state, took = overall_state(notice.counts), max(notice.ended_at - notice.submitted_at, 0)
    which = f"{notice.name} ({notice.job})" if notice.name else notice.job
    message = f"{notice.owner}'s job {which} {'was cancelled' if state == 'cancelled' else state}"
    message += f" after {format_duration(round(took))}"
    if sum(notice.counts.values()) > 1:
        message += ": " + ", ".join(f"{count:,} {each}" for each, count in notice.counts.items() if count)
    job = {"id": notice.job, "name": notice.name, "owner": notice.owner, "state": state}
    times = {"submitted_at": notice.submitted_at, "ended_at": notice.ended_at}
    dates = {key: datetime.fromtimestamp(at, UTC) for key, at in times.items()}
    return msgspec.json.encode(
        {
            # For Slack, where a name such as <!channel> would otherwise call everyone.
            "text": html.escape(message, quote=False),
            "mrkdwn": False,
            "message": message,
            "id": notice.id,
            "job": {**job, "counts": notice.counts, **dates},
        }
    )


def post(hook: Webhook, notice: Notice) -> Outcome:
    """Blocks. It follows no redirect, reads no body, and no error has more of the address than its origin."""
    login = unquote_to_bytes(hook.login).decode("latin-1") or None
    headers = urllib3.make_headers(user_agent=f"bidwire/{VERSION}", basic_auth=login)
    headers |= {"Content-Type": "application/json", **_FOR_NTFY}
    target = "/" + hook.path.lstrip("/") + (f"?{hook.query}" if hook.query else "")
    kind = urllib3.HTTPSConnectionPool if hook.scheme == "https" else urllib3.HTTPConnectionPool
    try:
        with kind(hook.host, hook.port, timeout=_TIMEOUT_S, retries=False) as pool:
            answer = pool.urlopen(
                "POST", target, body_of(notice), headers, redirect=False, preload_content=False
            )
            answer.close()
    except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
        return Outcome(f"cannot reach {hook.origin}: {_cause(error)}", may_pass=True)
    if 200 <= answer.status < 300:
        return Outcome()
    wait = answer.headers.get("Retry-After", "")[:9]
    may_pass = answer.status >= 500 or answer.status in _PASSING
    return Outcome(
        f"{hook.origin} answered {answer.status}", may_pass, float(wait) if wait.isdecimal() else 0
    )


def _cause(error: Exception) -> str:
    """urllib3's own messages may hold the path."""
    match error.__cause__ or error.__context__ or error:
        case ssl.SSLCertVerificationError(verify_message=why):
            return f"its certificate is not trusted ({why})"
        case TimeoutError():
            return f"no answer within {_TIMEOUT_S:g}s"
        case OSError(strerror=str() as why):
            return why
        case cause:
            return f"its answer is broken ({type(cause).__name__})"
