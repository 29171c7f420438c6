"""The part of scontrol that needs no cluster: lists of hosts, and what a job asks about itself."""

from __future__ import annotations

import os
import signal

from .file_names import file_name
from .layout import own_file, setting
from .lists import hosts_in
from .refusal import Refusal


def show_hosts(words: list[str]) -> bool:
    """Whether the words were `show hostnames` or `show hostlist`, which it has then done."""
    entity = words[1].lower() if words[1:] and words[0].lower() == "show" else ""
    is_names = len(entity) > 4 and "hostnames".startswith(entity)
    if not (is_names or entity.startswith("hostl")):
        return False
    text = " ".join(words[2:]) or os.environ.get("SLURM_JOB_NODELIST")
    if not text:
        raise Refusal("the list of hosts is empty: give one")
    hosts = sorted(hosts_in(text)) if entity == "hostlistsorted" else hosts_in(text)
    print(*hosts, sep="\n" if is_names else ",")
    return True


def is_own_job(text: str) -> bool:
    env = os.environ
    element = f"{env.get('SLURM_ARRAY_JOB_ID')}_{env.get('SLURM_ARRAY_TASK_ID')}"
    return text.lower().replace("jobid=", "") in (env["SLURM_JOB_ID"], element)


def about_own_job(words: list[str]) -> bool:
    """Whether the words ask for something that this job can do for itself, which it has then done."""
    if not (words and is_own_job(words[-1])):
        return False
    verb = [word.lower() for word in words[:-1]]
    if verb == ["requeue"]:
        requeue()
    elif verb in (["show", "job"], ["show", "jobid"]):
        _show_job()
    else:
        return False
    return True


def requeue(_: object = None) -> int:
    if setting("REQUEUE") == "no":
        raise Refusal("the job has --no-requeue: leave that out")
    if os.environ.get("BIDWIRE_NODE_RANK", "0") != "0":
        raise Refusal("a job requeues itself from its first node: call this in task 0, or in the script")
    if os.path.exists(own_file("stopping")) and not os.path.exists(own_file("requeue")):
        raise Refusal("the job is being stopped already: ask for an earlier signal with --signal")
    # The SIGTERM that this brings must not make it look as if it had failed.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open(own_file("requeue"), "w").close()
    return 0


def _show_job() -> None:
    env = os.environ
    folder = setting("FOLDER") or env["SLURM_SUBMIT_DIR"]
    output, error = (
        os.path.join(folder, file_name(setting(name) or setting("OUTPUT"), env))
        for name in ("OUTPUT", "ERROR")
    )
    minutes = int(float(env.get("BIDWIRE_TIMEOUT_S", 0)) // 60)
    limit = f"{minutes // 1440}-" * (minutes >= 1440) + f"{minutes // 60 % 24:02}:{minutes % 60:02}:00"
    lines = [
        f"JobId={env['SLURM_JOB_ID']} JobName={env['SLURM_JOB_NAME']}",
        f"JobState=RUNNING Restarts={env.get('SLURM_RESTART_COUNT', 0)} BatchFlag=1",
        f"TimeLimit={limit if minutes else 'UNLIMITED'}",
        f"Partition={env['SLURM_JOB_PARTITION']}",
        f"NodeList={env['SLURM_JOB_NODELIST']}",
        f"NumNodes={env['SLURM_JOB_NUM_NODES']}",
        f"Command={setting('SCRIPT') or '(null)'}",
        f"WorkDir={folder}",
        f"StdErr={error}",
        f"StdOut={output}",
    ]
    print(*lines, sep="\n   ", end="\n\n")
