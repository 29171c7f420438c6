"""The NATS subjects. Each carries its sender's or receiver's id, so that permissions can follow them.

A node's is its name. Messages carry its random id, which tells twins and replaced machines apart.
"""

import hashlib
import re

from bidwire_shared.errors import InputError
from bidwire_shared.model.node_info import EVERYONE

DEFAULT_PREFIX = "bidwire"
# After a stream's key, it marks the requester's own message to the node.
TICKET = "ticket"
_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# A name that looks like another's id gets a digest too, so that no two names have one id.
_OWN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}(?<!-[0-9a-f]{20})")


def subject_id(name: str) -> str:
    """The one subject token that stands for a node's or a client's name, which may be any text."""
    if _OWN_ID.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:20]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:40]}-{digest}"


def trusted_ids(names: tuple[str, ...]) -> tuple[str, ...]:
    """The clients that a node trusts, in the form that a job's owner has."""
    return (EVERYONE,) if EVERYONE in names else tuple(map(subject_id, names))


def sender_of(subject: str) -> str:
    """The id in a subject that a node or a client published on."""
    return subject.split(".")[2]


def stream_key_of(subject: str) -> str:
    """`CLIENT.STREAM`, in a subject between the requester and a node."""
    return ".".join(subject.split(".")[4:6])


class Subjects:
    """The subjects of one cluster. `*` as an id subscribes to all."""

    def __init__(self, prefix: str = DEFAULT_PREFIX) -> None:
        if not _ID.fullmatch(prefix):
            raise InputError(f"the prefix {prefix!r} must be 1 to 64 letters, digits, '-' or '_'")
        self.prefix = prefix
        self.leader_announcement = f"{prefix}.all.leader"
        self.leader_ping = f"{prefix}.store.ping"

    def up(self, node: str) -> str:
        return f"{self.prefix}.up.{node}.control"

    def up_logs(self, node: str) -> str:
        return f"{self.prefix}.up.{node}.logs"

    def up_files(self, node: str) -> str:
        return f"{self.prefix}.up.{node}.files"

    def down(self, node: str) -> str:
        return f"{self.prefix}.down.{node}.control"

    def up_stream(self, node: str, key: str) -> str:
        return f"{self.prefix}.up.{node}.stream.{key}"

    def down_stream(self, node: str, key: str) -> str:
        return f"{self.prefix}.down.{node}.stream.{key}"

    def node_inbox(self, node: str) -> str:
        return f"{self.prefix}.down.{node}.inbox"

    def api(self, client: str) -> str:
        return f"{self.prefix}.api.{client}"

    def admin(self, client: str) -> str:
        """Like `api`. Whoever the server lets publish here may manage the cluster and others' jobs."""
        return f"{self.prefix}.admin.{client}"

    def client_files(self, client: str) -> str:
        return f"{self.prefix}.files.{client}"

    def client_inbox(self, client: str) -> str:
        """The requester answers a client only on subjects below this one."""
        return f"{self.prefix}.inbox.{client}"

    def client_stream(self, client: str, stream: str) -> str:
        """The client hears the stream here, and names this as the reply subject of the frames that it sends.

        Those go on `client_files`, so that streams need no permission beyond those for files.
        """
        return f"{self.client_inbox(client)}.stream.{stream}"

    def store(self, name: str) -> str:
        return f"{self.prefix}.store.{name}"

    def stream(self, name: str) -> str:
        return f"{self.prefix}_{name}"
