"""Tells another scheduler's job file from ours."""

import re


def scheduler_of(document: object) -> str | None:
    """Whose job file this is, if it is not Bidwire's."""
    entries = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    if "kind" in entries and not {"apiversion", "metadata", "spec", "items"}.isdisjoint(entries):
        return "Kubernetes"
    # Before its version 1.1, Bacalhau had a Spec, alone or inside a Job.
    is_older = isinstance(entries.get("spec", entries.get("job")), dict)
    return "Bacalhau" if is_older or isinstance(entries.get("tasks"), list) else None


def is_bacalhau_template(text: str) -> bool:
    return "{{" in text and bool(re.search(r"(?im)^tasks:[ \t]*+(?:$|[#\[])", text))
