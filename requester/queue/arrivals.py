"""Lets new jobs into the queue: at once, or in groups while short ones stream in one by one.

Nodes that keep up with such a stream would get each job alone, and every message and journal write for
it would be one of its own. A group shares them.
"""

import math

from requester.auction.prefetch import FOLLOW_ON_S, is_short
from requester.scheduler_state import Books
from requester.state.entities import Job

_STREAM_GAP_S = 0.005


class Arrivals:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._last_at = -math.inf

    def add(self, job: Job, alone: bool) -> None:
        """`alone` means that the job was the only one in its request."""
        books, queue = self._books, self._books.queue
        ticket = books.open_ticket(job)
        gap_s, self._last_at = books.now.mono - self._last_at, books.now.mono
        # A job that already waits could overtake this one meanwhile, and keep the room for days.
        gathers = alone and gap_s < _STREAM_GAP_S and is_short(ticket.shape) and not queue.order
        queue.arriving.append(ticket)
        if not gathers:
            queue.let_in()
        elif len(queue.arriving) == 1:
            books.after(FOLLOW_ON_S, queue.let_in)
