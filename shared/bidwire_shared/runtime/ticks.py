"""Periodic work wakes at multiples of its period, so that all of it shares one waking of an idle process."""

import asyncio
import time


def to_next_tick_s(period_s: float) -> float:
    """Between a tenth of the period and a tenth over it, since a timer may fire a moment early."""
    return period_s * 1.1 - (time.monotonic() + period_s * 0.1) % period_s


async def next_tick(period_s: float) -> None:
    await asyncio.sleep(to_next_tick_s(period_s))
