"""Hands each request that changes the state to its handler."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bidwire_requester.api import secrets, streams
from bidwire_requester.api.admin import Admin
from bidwire_requester.api.caller import Caller
from bidwire_requester.api.job_changes import JobChanges
from bidwire_requester.api.submission import Submission
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.protocol import api

Command = (
    api.Submit
    | api.Cancel
    | api.CancelMany
    | api.CancelAll
    | api.Retry
    | api.Update
    | api.Scale
    | api.Share
    | api.Remove
    | api.MarkFetched
    | api.SetSecret
    | api.RemoveSecret
    | api.Drain
    | api.Resume
    | api.Label
    | api.Forget
    | api.AccessChanged
    | api.OpenStream
)


def handlers(
    cluster: SchedulerState, submission: Submission, jobs: JobChanges, admin: Admin
) -> dict[type, Callable[[Caller, Any], object]]:
    """Each gives the answer, or raises a `BidwireError` before anything has changed."""
    return {
        api.Submit: submission.submit,
        api.Cancel: jobs.cancel,
        api.CancelMany: jobs.cancel_many,
        api.CancelAll: jobs.cancel_all,
        api.Retry: jobs.retry,
        api.Update: jobs.update,
        api.Scale: jobs.scale,
        api.Share: jobs.share,
        api.Remove: jobs.remove,
        api.MarkFetched: jobs.mark_fetched,
        api.SetSecret: partial(secrets.set_secret, cluster),
        api.RemoveSecret: partial(secrets.remove_secret, cluster),
        api.Drain: admin.drain,
        api.Resume: admin.resume,
        api.Label: admin.label,
        api.Forget: admin.forget,
        api.AccessChanged: admin.access_changed,
        api.OpenStream: partial(streams.open_stream, cluster),
    }
