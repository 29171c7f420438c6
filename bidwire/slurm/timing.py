"""When a script's job starts and ends, and how often it runs."""

import time

from bidwire.jobfile.fields import Settings
from bidwire.slurm import dependencies, units
from bidwire.slurm.dependencies import Dependencies
from bidwire.slurm.job_options import Options, text
from bidwire.slurm.runtime import layout, values
from bidwire.slurm.runtime.lists import array_indices
from bidwire.slurm.runtime.refusal import Refusal
from bidwire_shared.model.job import MAX_TASKS, URGENT_PRIORITY
from bidwire_shared.wire import MAX_SECONDS

# A held job is one that starts at the end of time.
HELD_UNTIL_S = float(MAX_SECONDS)


def timing(options: Options, after: Dependencies | None, notes: list[str]) -> Settings:
    """When the job starts and ends."""
    limit_s = values.limit_s(options["time"]) if "time" in options else None
    settings: Settings = {"timeout_s": limit_s}
    if "dependency" in options:
        dependencies.conditions(options["dependency"])
        after = after or dependencies.unchecked(options["dependency"])
        settings |= {"after": after.after, "after_any": after.after_any}
        if after.is_widened:
            notes.append("--dependency waits for all of an array here, and not for one element")
    if "hold" in options or "begin" in options:
        settings["start_at"] = (
            HELD_UNTIL_S if "hold" in options else round(units.moment(options["begin"]).timestamp())
        )
    if "deadline" in options:
        if options.keys() & {"dependency", "hold", "begin"}:
            raise options["deadline"].refusal(
                "it cannot go with --dependency, --begin or --hold: leave it out"
            )
        settings["queue_timeout_s"] = int(
            units.moment(options["deadline"]).timestamp() - time.time() - (limit_s or 0)
        )
        if settings["queue_timeout_s"] <= 0:
            raise options["deadline"].refusal("the job cannot end by then: give a later one")
    if "nice" in options:
        nice = options["nice"].number(-(10**9), 10**9) if text(options, "nice") else 100
        settings["priority"] = min(-nice, URGENT_PRIORITY - 1)
    return settings


def requeueing(options: Options, is_attended: bool) -> Settings:
    """A job that someone feeds or watches runs once. Only --requeue is consent to be preempted."""
    if "no-requeue" in options or is_attended:
        return {"on_lost": "fail"}
    return {"requeue_on": layout.REQUEUE_CODE, "preemptible": "requeue" in options or None}


def array(options: Options) -> Settings:
    if not (option := options.get("array")):
        return {}
    indices, percent, most = option.value.partition("%")
    try:
        count = len(array_indices(indices))
        if percent and not (most.isascii() and most.isdigit() and len(most) < 8):
            raise Refusal("after the % comes the number of elements that may run at once")
    except Refusal as refusal:
        raise option.refusal(str(refusal)) from None
    return {"count": count, "max_running": min(int(most or 0), MAX_TASKS) or None}
