"""Translates when a Kubernetes CronJob fires."""

import re

from bidwire.jobfile.foreign.given import Given
from bidwire.jobfile.foreign.unsupported import Unsupported, refusal, required
from bidwire.jobfile.times import cron_line
from bidwire.manifests.field import Field
from bidwire_shared.errors import InputError
from bidwire_shared.model.cron import ZONE_PREFIX, zone_of
from bidwire_shared.model.units import quoted

_OVERLAPS = {
    "allow": "jobs never overlap here, as with Forbid: a firing waits until the last job has ended",
    "replace": "the last job is not stopped: a firing waits until it has ended. --timeout limits it",
    "forbid": "",
}


def translate_schedule(spec: Field, given: Given, unsupported: Unsupported) -> dict[str, str]:
    """The caller reads `jobTemplate`."""
    unsupported.sift(
        spec,
        "jobTemplate schedule timeZone concurrencyPolicy startingDeadlineSeconds suspend",
        "successfulJobsHistoryLimit failedJobsHistoryLimit",
    )
    if spec["suspend"].flag() and "cron" not in given.settings:
        unsupported.refuse(spec["suspend"], "a schedule cannot be paused, so submit it when it is to fire")
    policy = spec["concurrencyPolicy"]
    if (overlap := _OVERLAPS.get(policy.text().lower() or "allow")) is None:
        unsupported.add(policy.error(f"{quoted(policy.text())} is no policy: write Allow, Forbid or Replace"))
    elif overlap:
        unsupported.change(policy, overlap)
    unsupported.change_if_set(
        spec["startingDeadlineSeconds"], "a firing is never too late: missed ones make one job when they can"
    )
    return {} if "cron" in given.settings else {"cron": _line(spec["schedule"], spec["timeZone"])}


def _line(schedule: Field, time_zone: Field) -> str:
    words, zone = required(schedule).split(), time_zone.text().strip()
    # Kubernetes once took the zone in the line.
    if words and (inline := re.fullmatch("(?:CRON_)?TZ=(.*)", words[0])):
        if zone:
            raise schedule.error("it names a time zone, and so does timeZone: keep one")
        words, zone, time_zone = words[1:], inline[1], schedule
    if words[:1] == ["@every"]:
        raise refusal(schedule, "write the interval as a cron line, such as '*/15 * * * *'")
    start = ZONE_PREFIX + (zone or "UTC")
    try:
        zone_of(start)
    except InputError as error:
        raise time_zone.error(error.message) from None
    try:
        return cron_line(" ".join([start, *_same_days(words)]))
    except InputError as error:
        raise schedule.error(error.message) from None


def _same_days(words: list[str]) -> list[str]:
    """Spell out the steps that Kubernetes reads otherwise than Debian's cron, which Bidwire follows."""
    if len(words) != 5:
        return words
    minute, hour, day, month, weekday = (re.sub(r"\A\*/1\Z", "*", word.replace("?", "*")) for word in words)
    # Its week ends on 6, so a step never reaches Sunday as 7.
    weekday = re.sub(r"(?<![^,])(\w+)/", r"\1-6/", weekday)
    # Either of the two fields may match, even one that starts with a star.
    if "*" not in (day, weekday):
        day, weekday = day.replace("*", "1-31"), weekday.replace("*", "0-6")
    return [minute, hour, day, month, weekday]
