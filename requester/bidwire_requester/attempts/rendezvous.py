"""Tells the members of a task across nodes where the others are, and when all are ready to start.

None of this is journalled. Each member repeats where it stands until it starts, so a new leader learns it
within a second. If one has started, all were ready.
"""

from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt
from bidwire_shared.protocol.messages import Contact, Gathered, Go, Peers, Present

_LOOPBACK = "127.0.0.1"


class Rendezvous:
    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        # By node and seq.
        self._heard: dict[tuple[str, int], Present] = {}

    def hear(self, member: Attempt, present: Present) -> None:
        members = self._cluster.state.jobs[member.job].whole(member).members
        if member.stop or not members:
            return
        if any(other.started_at is not None for other in members):
            self._send(member, Go(member.seq))
            return
        earlier = self._heard.get((member.node, member.seq))
        if not (earlier and earlier.stage == "ready"):
            self._heard[member.node, member.seq] = present
        heard = [found for other in members if (found := self._heard.get((other.node, other.seq)))]
        if len(heard) < len(members) or any(other.stop or other.state != "running" for other in members):
            return
        # News is passed on to all at once. A repeat says that its sender has missed the answer.
        is_news = not earlier or earlier.stage != present.stage
        are_ready = all(each.stage == "ready" for each in heard)
        for other in members if is_news else (member,):
            if are_ready:
                self._send(other, Go(other.seq))
            elif heard[other.rank].stage == "listening" and (other is member or not earlier):
                self._send(other, Gathered(other.seq, peers_of([each.contact for each in heard])))

    def forget_ended(self) -> None:
        live = self._cluster.state.live
        self._heard = {
            (node, seq): it for (node, seq), it in self._heard.items() if seq in live.get(node, ())
        }

    def _send(self, member: Attempt, item: Gathered | Go) -> None:
        self._cluster.send(self._cluster.nodes[member.node], item)


def peers_of(contacts: list[Contact]) -> Peers:
    """A node that knows no address of its own is on the server's machine, which the others reach already."""
    beside_server = next((contact.server for contact in contacts if contact.server), _LOOPBACK)
    hosts = tuple(contact.host or beside_server for contact in contacts)
    return Peers(hosts, tuple(contact.port for contact in contacts), contacts[0].secret)
