"""Which versions of nats-server are fit for a lasting cluster."""

import re

Version = tuple[int, ...]

_FIRST_WITH_SYNC = (2, 10, 0)
# CVE-2026-33249: a member can aim trace messages at any subject, and so past its permissions.
_FLAWED = (((2, 11, 0), (2, 11, 14)), ((2, 12, 0), (2, 12, 5)))


def parse_version(text: str) -> Version:
    """Empty if `text` holds none."""
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


def why_unfit(version: Version, on_network: bool) -> str | None:
    """Completes the sentence "the server is …"."""
    server = f"nats-server {'.'.join(map(str, version))}"
    if version < _FIRST_WITH_SYNC:
        return f"{server}, which cannot sync its writes, so a power cut would lose acknowledged jobs"
    if on_network and any(first <= version <= last for first, last in _FLAWED):
        return f"{server}, in which a member can get past its permissions (CVE-2026-33249)"
    return None
