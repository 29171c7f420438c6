"""An installed Bidwire has all that it needs, far from the checkout and without the development tools."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import pytest

from tests.places import ROOT

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_INSTALL"), reason="it downloads: make test-install")

PACKAGES = ["bidwire", "compute_node/bidwire_node", "requester/bidwire_requester", "shared/bidwire_shared"]
SLURM_SCRIPT = "#!/bin/sh\n#SBATCH --ntasks=2\nsrun sh -c 'echo step $SLURM_PROCID'\n"
EXECUTOR = "import bidwire\nwith bidwire.Executor() as pool: print(pool.submit(lambda: 6 * 7).result())"


@pytest.fixture(params=["wheel", "git"])
def installed(request, tmp_path, cluster, monkeypatch):
    """The new environment, whose `bidwire` the cluster then runs."""
    pip, venv = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"], tmp_path / "venv"
    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        [source] = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    subprocess.run([*pip, "--python", venv / "bin/python", "install", "--no-compile", source], check=True)
    search = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    server = os.environ.get("BIDWIRE_NATS_SERVER") or shutil.which("nats-server", path=search)
    cluster.env |= {"PATH": f"{venv}/bin:/usr/bin:/bin", "BIDWIRE_NATS_SERVER": server}
    cluster.env.pop("PYTHONPATH", None)
    monkeypatch.setattr("tests.cluster.BIDWIRE", str(venv / "bin/bidwire"))
    return venv


def tracked(folder):
    return subprocess.check_output(["git", "ls-files"], cwd=ROOT / folder, text=True).splitlines()


def test_it_runs_a_job_a_slurm_script_a_function_and_the_dashboard(installed, cluster):
    [packages] = installed.glob("lib/*/site-packages")
    files = [Path(Path(package).name, name) for package in PACKAGES for name in tracked(package)]
    assert [file for file in files if not (packages / file).is_file()] == []

    assert cluster.cli("run", "--", "echo", "hello").stdout == "hello\n"
    cluster.cli("up", "--detach", "--port=0", "--cpu=2")
    (cluster.work / "job.sh").write_text(SLURM_SCRIPT)
    cluster.cli("wait", job := cluster.cli("submit", "job.sh").stdout.strip())
    assert sorted(cluster.cli("logs", job).stdout.splitlines()) == ["step 0", "step 1"]
    python = [installed / "bin/python", "-c", EXECUTOR]
    assert subprocess.check_output(python, cwd=cluster.work, env=cluster.env, text=True) == "42\n"

    served = json.loads(cluster.popen("web", "--port=0", "--no-open", "--json").stdout.readline())

    def get(path):
        address = f"http://{urlsplit(served['url']).netloc}{path}"
        with urlopen(Request(address, headers={"Authorization": f"Bearer {served['token']}"})) as answer:
            return answer.read()

    linked = set(re.findall(r'"(/static/[^"]+)"', get("/").decode()))
    assert {Path(path).suffix for path in linked} >= {".js", ".css"}
    assert all(map(get, linked))
    assert job.encode() in get("/api/jobs")
    cluster.cli("down", "--force")
