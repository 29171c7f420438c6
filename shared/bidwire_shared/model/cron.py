"""Cron lines, as a job stores them: `CRON_TZ=Europe/Oslo 0 3 * * *`."""

import math
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted

ZONE_PREFIX = "CRON_TZ="
_WORDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FORM = "write minute, hour, day, month and weekday in quotes, such as '0 3 * * *', or @daily"


def zone_of(line: str) -> ZoneInfo:
    name = line.partition(" ")[0].removeprefix(ZONE_PREFIX)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"there is no time zone {quoted(name)}: name one such as Europe/Oslo or UTC"
        ) from None


def next_firing(line: str, after: float) -> float:
    """The first that is later than `after`, in seconds since the Unix epoch. Infinite if there is none."""
    fields = line.partition(" ")[2]
    fields = _WORDS.get(fields.lower(), fields).replace("?", "*")
    try:
        # Elsewhere a sixth field is the second, the year or the command.
        if len(fields.split()) != 5:
            raise CronSimError(f"it has {len(fields.split())} of five fields")
        times = CronSim(fields, datetime.fromtimestamp(after, zone_of(line)))
    except CronSimError as error:
        raise InputError(f"{quoted(fields)} is not a cron line ({str(error).lower()}): {_FORM}") from None
    # In the hour that comes twice, the next time on the wall clock can be in the past.
    return next((at for moment in times if (at := moment.timestamp()) > after), math.inf)
