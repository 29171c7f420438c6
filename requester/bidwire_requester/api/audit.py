"""The audit log as a caller may see it: all of it for an admin, else what concerns them."""

from datetime import UTC, datetime
from itertools import islice

from bidwire_requester.api.caller import Caller
from bidwire_requester.state.audit_log import AuditLog
from bidwire_shared.protocol import api
from bidwire_shared.protocol.admin_views import AuditEntry
from bidwire_shared.protocol.subjects import subject_id


def audit_entries(log: AuditLog, caller: Caller, request: api.GetAudit) -> list[AuditEntry]:
    by = request.by and subject_id(request.by)
    found = (
        AuditEntry(datetime.fromtimestamp(e.at, UTC), e.by, e.action, e.target, e.owner or None, e.detail)
        for e in log.newest_first()
        if (caller.admin or caller.client in (e.by, e.owner)) and by in (None, e.by) and e.at >= request.since
    )
    return list(islice(found, request.limit))[::-1]
