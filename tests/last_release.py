"""The last release's code, and the nats-server that it came with."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.places import ROOT

COMMIT = "e588df3"
_PACKAGES = ("bidwire", "compute_node", "requester", "shared")


def old_server():
    path = Path(sys.prefix, "old", "nats-server")
    if not path.exists():
        pytest.skip("it needs Debian 12's nats-server, which `make test` fetches where there is apt")
    return str(path)


def old_code(folder):
    """Unpack the release, and give the variables with which `bidwire` is that release."""
    command = ["git", "-c", "safe.directory=*", "archive", COMMIT, *_PACKAGES]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"it needs git, and a clone that has the commit {COMMIT}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
