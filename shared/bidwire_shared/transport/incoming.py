"""Checks the messages that a daemon receives. A bad one is logged and dropped."""

from collections.abc import Callable
from typing import TypeVar

from nats.aio.msg import Msg

from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.wire import MALFORMED, clip

_T = TypeVar("_T")


def drop(message: Msg, why: str) -> None:
    log.warning("dropped a malformed message", subject=message.subject, error=clip(why))


def decoded(message: Msg, decode: Callable[[bytes], _T]) -> _T | None:
    try:
        return decode(message.data)
    except MALFORMED as error:
        drop(message, str(error))
        return None


def replies_to(message: Msg, inbox: str) -> bool:
    """NATS does not check a reply subject, so a sender could have us publish where it may not."""
    if not (is_own := message.reply.startswith(f"{inbox}.")):
        drop(message, "its reply subject is not in its sender's inbox")
    return is_own
