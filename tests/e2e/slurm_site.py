"""A cluster of two nodes with Slurm's commands on the PATH, as a user of those would have it."""

import subprocess
import sys
from pathlib import Path

from bidwire.cli.slurm import write_commands
from tests.cluster import PATIENCE_S, until
from tests.e2e.scene import start


class Site:
    def __init__(self, cluster):
        flags = "--cpu 4 --memory 16GiB --gpus 2xT4:16GiB"
        self.cluster, self.work = start(cluster, a=flags, b=flags), cluster.work
        commands = write_commands(cluster.folder / "slurm-bin")[0].parent
        self.env = cluster.env | {"PATH": f"{commands}:{Path(sys.executable).parent}:{cluster.env['PATH']}"}

    def sh(self, line, code=0, timeout=PATIENCE_S):
        ran = subprocess.run(
            line,
            shell=True,
            cwd=self.work,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        assert ran.returncode == code, ran.stdout + ran.stderr
        return ran

    def script(self, name, options, body):
        (self.work / name).write_text(f"#!/bin/bash\n#SBATCH -o {name}.out {options}\n{body}\n")
        return name

    def submit(self, *args):
        """The job's id, whose first nine digits are its number."""
        return self.cluster.submit(*args)

    def text(self, name):
        path = self.work / name
        return path.read_text() if path.exists() else ""

    def see(self, name, words):
        until(lambda: words in self.text(name), f"{words!r} in {name}")
