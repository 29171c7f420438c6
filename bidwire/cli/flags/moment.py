"""Reads a flag such as `--since`."""

from datetime import UTC, datetime, timedelta

import click

from bidwire_shared.errors import InputError
from bidwire_shared.model.units import parse_duration, quoted


def moment(_context: click.Context, flag: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except ValueError:
        try:
            return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
        except InputError:
            raise InputError(
                f"--{flag.name}: {quoted(text)} is not a time: write a date (2026-03-01), a date and a time"
                " (2026-03-01T14:30), or how long ago (7d)"
            ) from None
