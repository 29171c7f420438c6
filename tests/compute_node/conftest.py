"""Fixtures for the compute node's tests."""

import pytest

from bidwire_shared.runtime.daemon_log import Logger


@pytest.fixture
def warnings_said(monkeypatch):
    """The warnings that this process logs, each with its fields."""
    lines = []
    monkeypatch.setattr(Logger, "warning", lambda _, event, /, **fields: lines.append(f"{event} {fields}"))
    return lines
