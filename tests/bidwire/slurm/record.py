"""Prints what a real Slurm makes of each of `scripts/`: `python record.py > expected.json`.

The kept answers are those of Debian 12's slurm-wlm 22.05.8, with select/cons_tres, CR_CPU, the
partitions main, gpu and long, and four nodes n1 to n4 on localhost.
Each had 64 CPUs, 2,000,000 MiB, the features ssd, a100 and v100, and gpu:a100:4,gpu:L40S:2,gpu:gtx:2.
"""

import getpass
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

VARIABLES = (
    *("JOB_NAME", "NTASKS", "NPROCS", "NTASKS_PER_NODE", "CPUS_PER_TASK", "CPUS_PER_GPU", "MEM_PER_NODE"),
    *("MEM_PER_CPU", "MEM_PER_GPU", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "JOB_ACCOUNT"),
)
CALLERS = {"KEPT": "kept", "OTHER": "other"}


def slurm(*command):
    return subprocess.check_output(command, text=True, env=os.environ | CALLERS).strip()


def record(script, folder):
    os.chdir(folder)
    os.mkdir("inner")
    told = folder / "told"
    Path(script.name).write_text(f"{script.read_text()}/usr/bin/env -0 > {told}.new; mv {told}.new {told}\n")
    try:
        job = slurm("sbatch", "--hold", "--parsable", script.name)
    except subprocess.CalledProcessError:
        return "refused"
    indices = sorted(int(index) for index in slurm("squeue", "-hrj", job, "-o%K").split() if index != "N/A")
    shown = dict(re.findall(r"(\S+?)=(\S*)", slurm("scontrol", "show", "job", job)))
    slurm("scontrol", "release", f"{job}_{indices[0]}" if indices else job)
    while not told.exists():
        time.sleep(0.1)
    slurm("scancel", job)
    env = dict(item.split("=", 1) for item in told.read_text().split("\0") if item)

    def file_with(line):
        files = (
            path for path in folder.rglob("*") if path.is_file() and line in path.read_text().splitlines()
        )
        name = str(next(files).relative_to(folder)).replace(getpass.getuser(), "USER")
        name = re.sub(rf"(?<![0-9]){env['SLURM_JOB_ID']}(?![0-9])", "JOB", name)
        return re.sub(rf"(?<![0-9]){job}(?![0-9])", "ARRAY", name)

    return {
        "time_limit": shown["TimeLimit"],
        "nodes": int(env["SLURM_JOB_NUM_NODES"]),
        "cpus": int(env["SLURM_CPUS_ON_NODE"]),
        "gpus": int(env.get("SLURM_GPUS_ON_NODE", "0")),
        "gpu_model": "".join(re.findall(r"gpu:([A-Za-z]\w*)", shown.get("TresPerNode", ""))),
        "indices": indices,
        "throttle": int(shown.get("ArrayTaskThrottle", 0)),
        "requeue": shown["Requeue"] == "1",
        "nice": int(shown["Nice"]),
        "stdout": file_with("out"),
        "stderr": file_with("err"),
        "variables": {name: env[f"SLURM_{name}"] for name in VARIABLES if f"SLURM_{name}" in env},
        "exported": {name: env[name] for name in (*CALLERS, "SET") if name in env},
    }


if __name__ == "__main__":
    lines = []
    for path in sorted(Path(__file__).resolve().with_name("scripts").iterdir()):
        with tempfile.TemporaryDirectory() as made:
            lines.append(f'"{path.name}": {json.dumps(record(path, Path(made)))}')
    print("{\n" + ",\n".join(lines) + "\n}")
