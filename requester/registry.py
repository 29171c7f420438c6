"""The nodes: who is there under which name, what each reports, and when one counts as lost."""

from requester.attempts.reports import Attempts
from requester.auction.auctions import Auctions
from requester.nodes.node_state import Peer
from requester.scheduler_state import Books
from requester.state import records
from shared.messages import (
    Ack,
    Bid,
    Decline,
    Down,
    DownItem,
    Ended,
    Goodbye,
    Heartbeat,
    Introduce,
    Refusal,
    Returned,
    Started,
    Stop,
    Up,
    Welcome,
)
from shared.node_info import NodeInfo
from shared.subjects import subject_id
from shared.transfer import result_at
from shared.units import format_duration

_MAX_RIVALS = 16
_RIVAL_WAIT_S = 10.0
_MANY_SILENT = 3


class Registry:
    """Silence is measured on `listened_s`, a clock that runs only while the requester can hear itself."""

    def __init__(self, books: Books, attempts: Attempts, auctions: Auctions) -> None:
        self._books = books
        self._attempts = attempts
        self._auctions = auctions
        self._by_subject: dict[str, Peer] = {}
        self.heartbeat_s = min(books.config.lost_after_s / 6, 10.0)
        self.echo_s = min(self.heartbeat_s, 1.0)
        self.listened_s = 0.0
        self._echoed_at = books.now.mono
        self._paused = False
        for name, node in books.state.nodes.items():
            peer = self._add(node.info)
            if node.lost_at is None:
                books.market.enter(peer)
            for attempt in books.state.live[name].values():
                attempts.take_up(peer, attempt)

    def _add(self, info: NodeInfo) -> Peer:
        peer = Peer(info, self.listened_s)
        self._books.peers[peer.name] = self._by_subject[peer.subject] = peer
        return peer

    def receive(self, sender: str, up: Up) -> None:
        books = self._books
        peer = self._by_subject.get(sender)
        node = books.node(peer) if peer else None
        beat = next((item for item in up.items if isinstance(item, Heartbeat)), None)
        info = beat.info if beat else None
        if info and (subject_id(info.name) != sender or (peer and peer.name != info.name)):
            books.note("warning", "dropped a node's info under another name", sender=sender, name=info.name)
            return
        if books.state.fleet.bars(info.name if info else peer.name if peer else ""):
            return
        known = node and node.id == up.node_id and node.lost_at is None
        if node and known and up.incarnation < node.incarnation:
            return
        # A node that is past the last award joins anew, or it would pass over every award until there.
        current = node and known and up.incarnation == node.incarnation and up.applied <= node.last_seq
        if beat and info and not (node and current and beat.revision <= node.revision):
            if peer and node and node.id != up.node_id and not self._may_replace(peer, up):
                return
            peer = self._join(peer or self._add(info), up, beat, info)
        elif not (peer and current):
            self._tell(sender, up.node_id, up.incarnation, Introduce())
            return
        self._hear(peer, up)

    def _tell(self, subject: str, node_id: str, incarnation: int, item: DownItem) -> None:
        """Send to an agent that is not, or not yet, the one known under its name."""
        self._books.output.downs.append((subject, Down(self._books.leader, node_id, incarnation, 0, [item])))

    def _may_replace(self, peer: Peer, up: Up) -> bool:
        """A new agent takes a name over only when the old one has left, or does not answer a call."""
        books = self._books
        node = books.node(peer)
        if node.stopped or node.lost_at is not None:
            return True
        if up.node_id not in peer.rivals and len(peer.rivals) >= _MAX_RIVALS:
            del peer.rivals[next(iter(peer.rivals))]
        _, since = peer.rivals.setdefault(up.node_id, (up.incarnation, self.listened_s))
        peer.rivals[up.node_id] = (up.incarnation, since)
        books.send(peer, Introduce())
        return self.listened_s - since >= min(_RIVAL_WAIT_S, books.config.lost_after_s)

    def _join(self, peer: Peer, up: Up, beat: Heartbeat, info: NodeInfo) -> Peer:
        books = self._books
        old = books.state.nodes.get(peer.name)
        held = set(beat.held) if old and old.id == up.node_id else set()
        restarted = not old or (old.id, old.incarnation) != (up.node_id, up.incarnation)
        if old and (old.id != up.node_id or old.boot != beat.boot):
            cause = (
                "its machine restarted" if old.id == up.node_id else "another machine took its node's name"
            )
            for attempt in [a for seq, a in books.state.live[peer.name].items() if seq not in held]:
                self._attempts.lose(peer, attempt, cause)
        for seq in sorted(held & old.missing.keys()) if old else ():
            if adopted := books.state.adoptable(peer.name, seq):
                books.record(records.AttemptAdopted(peer.name, seq))
                self._attempts.take_up(peer, adopted)
                books.output.changed_jobs.add(adopted.job)
        if restarted or (old and old.lost_at is not None):
            books.note("info", "node joined", node=peer.name, version=info.version)
            peer.applied = up.applied
        if restarted:
            peer.mix_version = 0
            if old:  # Restarting the agent is how a node is usually mended.
                books.health.resume(peer)
            peer.rivals.clear()
            for ticket in [t for t in books.queue.tickets.values() if peer in t.declines] if old else ():
                del ticket.declines[peer]
                books.queue.wake(ticket)
        last_seq = max(old.last_seq if old else 0, up.applied)
        books.record(records.NodeJoined(up.node_id, up.incarnation, beat.boot, beat.revision, info, last_seq))
        books.market.leave(peer)
        for ticket in books.queue.tickets.values() if info.pool != peer.info.pool else ():
            if peer in ticket.placed:
                ticket.change_pool(peer, info.pool)
                books.queue.wake(ticket)
        peer.describe(info)
        for attempt in books.state.live[peer.name].values():
            self._attempts.claim_room(peer, attempt)
        books.market.enter(peer)
        peer.connected = False
        return peer

    def _hear(self, peer: Peer, up: Up) -> None:
        books, attempts = self._books, self._attempts
        node, live = books.node(peer), books.state.live[peer.name]
        peer.heard = self.listened_s
        peer.applied = max(peer.applied, up.applied)
        ack, strays = Ack(), []
        for item in up.items:
            if isinstance(item, Ended | Returned):
                if attempt := live.get(item.seq):
                    if isinstance(item, Ended):
                        attempts.ended(peer, attempt, item)
                    else:
                        attempts.returned(peer, attempt, item)
                elif isinstance(item, Ended) and item.result:
                    self._note_late_result(peer, item.result)
                ack.ended.append(item.seq)
            elif isinstance(item, Bid | Decline):
                self._auctions.answered(peer, item)
            elif isinstance(item, Started):
                if attempt := live.get(item.seq):
                    attempts.started(peer, attempt, item)
                else:
                    strays.append(item.seq)
                ack.started.append(item.seq)
            elif isinstance(item, Heartbeat):
                strays += self._reconcile(peer, item, up.applied)
            elif isinstance(item, Goodbye) and not node.stopped:
                books.record(records.NodeStopped(peer.name))
                books.note("info", "node stopped", node=peer.name, running=len(live))
                peer.connected = False
                books.refresh_offer(peer)
        if ack.started or ack.ended:
            books.send(peer, ack)
        if strays:
            books.send(peer, Stop(strays))
        if not node.stopped:
            self._note_alive(peer)

    def _note_late_result(self, peer: Peer, address: str) -> None:
        """The attempt was given up for lost, but what it wrote can still be had."""
        books, result = self._books, result_at(address)
        job = books.state.jobs.get(result.job) if result else None
        attempt = job.attempt(result.index, result.number) if job and result else None
        if attempt and attempt.node == peer.name and not attempt.result:
            books.record(records.ResultPublished(attempt.job, attempt.index, attempt.number))
            books.output.changed_jobs.add(attempt.job)

    def _note_alive(self, peer: Peer) -> None:
        if not peer.connected:
            peer.connected = True
            self._books.refresh_offer(peer)
            self._attempts.deliver(peer)
        for node_id, (incarnation, _) in peer.rivals.items():
            reason = f"a running agent already has the name {peer.name!r}: choose another with --name"
            self._tell(peer.subject, node_id, incarnation, Refusal(reason))
        peer.rivals.clear()

    def _reconcile(self, peer: Peer, beat: Heartbeat, applied: int) -> list[int]:
        """Compare what the node holds with the books, and return what it should not be running."""
        books = self._books
        node, live, held = books.node(peer), books.state.live[peer.name], set(beat.held)
        if not held:
            peer.empty_through = max(peer.empty_through, applied)
        if beat.revision > node.revision:
            books.send(peer, Introduce())
        elif beat.info:
            books.send(peer, Welcome(beat.revision, self.heartbeat_s))
        # A node keeps whatever it started until its end is acknowledged, so it never started these.
        for attempt in [a for seq, a in live.items() if seq <= applied and seq not in held]:
            if attempt.started_at is None:
                self._attempts.returned(peer, attempt, None)
            else:
                self._attempts.lose(peer, attempt, "its node has no record of it")
        return [seq for seq in beat.held if seq not in live]

    def echo(self) -> None:
        """The requester heard its own message. A long wait for it was an outage, and counts for little."""
        books, config = self._books, self._books.config
        self.listened_s += min(books.now.mono - self._echoed_at, 2 * self.echo_s)
        self._echoed_at = books.now.mono
        cut = self.listened_s - config.lost_after_s / 2
        quiet = [p for p in books.peers.values() if p.heard < cut and books.node(p).lost_at is None]
        silent = sum(not books.node(peer).stopped for peer in quiet)
        # So many at once points at the network or at this requester, and their tasks are likely running.
        paused = silent >= _MANY_SILENT and 2 * silent > books.market.supply.total() - (len(quiet) - silent)
        if paused and not self._paused:
            books.note(
                "warning", "many nodes fell silent together, so their tasks stay for now", nodes=silent
            )
        if self._paused and not paused:
            # Nodes come back one by one after an outage, and the last of them need a moment too.
            for peer in quiet:
                peer.heard = peer.heard if books.node(peer).stopped else cut
        self._paused = paused
        for peer in quiet:
            peer.connected = False
            books.market.withdraw(peer)
            patient = paused or books.node(peer).stopped
            limit_s = max(config.lost_after_s, config.restart_grace_s if patient else 0)
            if self.listened_s - peer.heard > limit_s:
                books.note("warning", "node lost", node=peer.name, running=len(books.state.live[peer.name]))
                self._lose(peer, f"its node was silent for {format_duration(limit_s)}")

    def _lose(self, peer: Peer, cause: str) -> None:
        books = self._books
        for attempt in list(books.state.live[peer.name].values()):
            self._attempts.lose(peer, attempt, cause)
        books.record(records.NodeLost(peer.name, books.now.wall))
        books.market.leave(peer)
        books.reserved.pop(peer, None)

    def retire(self, name: str, cause: str) -> None:
        """The node's machine is gone for good. What still ran there is lost, for this `cause`."""
        if peer := self._books.peers.get(name):
            peer.connected = False
            self._lose(peer, cause)
            self._forget(name)

    def forget_lost_before(self, wall: float) -> None:
        books = self._books
        for name, node in list(books.state.nodes.items()):
            if node.lost_at is not None and node.lost_at < wall:
                self._forget(name)

    def _forget(self, name: str) -> None:
        books = self._books
        books.record(records.NodeForgotten(name))
        peer = books.peers.pop(name)
        del self._by_subject[peer.subject]
        books.mail.pop(peer, None)
        self._attempts.forget(peer)
        books.queue.rebind()
