"""The base of every message and stored record, and the bounded types of their fields.

All are MessagePack maps. Readers ignore unknown fields and writers leave out defaults, so a field may
be added, but a default may never change. Every number and text has a bound, so that whatever decodes
also encodes, and nothing that reaches the journal can fail to come back.
"""

from typing import Annotated, dataclass_transform

import msgspec
from msgspec import Meta

MAX_AMOUNT = 2**56
MAX_SECONDS = 10**10
MAX_REASON = 1000
# NATS refuses a message above 1 MiB, headers included.
MAX_MESSAGE_BYTES = 900_000

Id = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}\Z")]
Name = Annotated[str, Meta(max_length=253)]
Reason = Annotated[str, Meta(max_length=MAX_REASON)]
Amount = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Price = Annotated[float, Meta(ge=-1e15, le=1e15)]


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Wire(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable value that is sent or stored."""


encode = msgspec.msgpack.Encoder().encode

# What a decoder raises for bytes that are not the expected message.
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def clip(reason: str) -> str:
    """Make any text fit a `Reason` field."""
    text = reason.encode(errors="replace").decode()
    return text if len(text) <= MAX_REASON else text[: MAX_REASON - 1] + "…"
