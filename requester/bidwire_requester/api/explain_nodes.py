"""Sums up, in one sentence, why each of many nodes does not take a job."""

from collections import Counter

from bidwire_shared.model.units import plural

_MAX_REASONS = 3
# By how a node's reason starts: what one such node does, and what several do.
_KINDS = {
    "busy": ("is busy", "are busy"),
    "reserved": ("is reserved for another job", "are reserved for other jobs"),
    "declin": ("declines it", "decline it"),
    "the node refused": ("declines it", "decline it"),
    "draining": ("is draining", "are draining"),
    "suspended": ("is suspended", "are suspended"),
    "lost": ("is away", "are away"),
    "not answering": ("is away", "are away"),
    "its agent is stopped": ("is away", "are away"),
    "has room": ("has room", "have room"),
}
_OTHER = "is closed to it", "are closed to it"
_RESERVED_FOR_IT = "but reserved for it"


def commonest(reasons: Counter[str]) -> str:
    """The few reasons that most nodes have, each in full."""
    shown = reasons.most_common(_MAX_REASONS)
    parts = [_of_nodes(reason, nodes) for reason, nodes in shown]
    if rest := reasons.total() - sum(nodes for _, nodes in shown):
        parts.append(f"other causes ({plural(rest, 'node')})")
    return "; ".join(parts)


def _of_nodes(reason: str, nodes: int) -> str:
    kind, _, shortage = reason.partition(": ")
    if kind == "busy" and shortage:
        return f"{plural(nodes, 'node')} {_KINDS[kind][nodes > 1]}, with {shortage}"
    return f"{reason} ({plural(nodes, 'node')})"


def by_kind(reasons: Counter[str]) -> str:
    """Many reasons are counted by kind, so that shades of "busy" do not hide the one node that declines."""
    if len(reasons) < _MAX_REASONS:
        return commonest(reasons)
    kinds: dict[tuple[str, str], Counter[str]] = {}
    for reason, nodes in reasons.items():
        verbs = next((verbs for start, verbs in _KINDS.items() if reason.startswith(start)), _OTHER)
        kinds.setdefault(verbs, Counter())[reason] = nodes
    *parts, last = (
        f"{its.total():,} {verbs[its.total() > 1]}{_detail(verbs, its)}"
        for verbs, its in sorted(kinds.items(), key=lambda kind: -kind[1].total())
    )
    listed = f"{', '.join(parts)} and {last}" if parts else last
    return f"of the {reasons.total():,} nodes that suit it, {listed}"


def _detail(verbs: tuple[str, str], reasons: Counter[str]) -> str:
    if own := sum(nodes for reason, nodes in reasons.items() if _RESERVED_FOR_IT in reason):
        return f" ({own:,} of them reserved for it)"
    if verbs not in (_KINDS["declin"], _OTHER):
        return ""
    example = reasons.most_common(1)[0][0].removeprefix("declined: ")
    return f" ({'such as: ' * (len(reasons) > 1)}{example})"
