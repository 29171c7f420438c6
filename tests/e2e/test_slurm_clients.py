"""Hydra, dask-jobqueue and Snakemake, unchanged. `make test-slurm-clients` installs them and runs this."""

import os
from pathlib import Path

import pytest

from tests.e2e.slurm_site import Site

PYTHON = os.environ.get("SLURM_CLIENTS_PYTHON", "")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not PYTHON, reason="`make test-slurm-clients` installs the clients"),
]

HYDRA = """
import hydra, os, pathlib

@hydra.main(version_base=None)
def main(config):
    pathlib.Path(f"hydra-{config.x}").write_text(f"{config.x ** 2} {os.environ['BIDWIRE_NODE']}")

if __name__ == "__main__":
    main()
"""
DASK = """
import os
from dask.distributed import Client
from dask_jobqueue import SLURMCluster

if __name__ == "__main__":
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with SLURMCluster(
        cores=1, memory="1GB", walltime="00:05:00", queue="regular", account="lab", log_directory="dask-logs",
        scheduler_options=local, worker_extra_args=["--host 127.0.0.1", "--no-dashboard"],
    ) as cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        print(sum(client.gather(client.map(lambda x: x * x, range(10)))))
        print(len(set(client.run(os.getenv, "SLURM_JOB_ID").values())))
"""
SNAKEFILE = """
rule total:
    input: expand("square-{n}.txt", n=[2, 3])
    output: "total.txt"
    resources: mem_mb=1000, runtime=5
    shell: "cat {input} > {output}"

rule square:
    output: "square-{n}.txt"
    threads: 2
    resources: mem_mb=1000, runtime=5, gpu=1
    shell: "echo $(({wildcards.n} ** 2)) $SLURM_GPUS_ON_NODE > {output}"

rule broken:
    output: "never.txt"
    shell: "exit 1"
"""


@pytest.fixture(scope="module")
def site(module_cluster):
    made = Site(module_cluster)
    made.env["PATH"] = f"{Path(PYTHON).parent}:{made.env['PATH']}"
    made.env["XDG_CACHE_HOME"] = str(module_cluster.tmp)
    return made


def states(site, name):
    return site.sh(f"sacct -nPX -o State --name {name}").stdout.split()


def test_hydras_launcher_runs_a_sweep(site):
    (site.work / "sweep.py").write_text(HYDRA)
    site.sh("python sweep.py --multirun hydra/launcher=submitit_slurm +x=1,2,3", timeout=200)
    assert [site.text(f"hydra-{x}")[:-1] for x in (1, 2, 3)] == ["1 ", "4 ", "9 "]
    assert len(states(site, "sweep")) == 3


def test_dask_jobqueue_starts_workers_and_cancels_them(site):
    (site.work / "pool.py").write_text(DASK)
    assert site.sh("python pool.py", timeout=200).stdout.split() == ["285", "2"]
    site.cluster.until(lambda: not site.sh("squeue -h -n dask-worker").stdout, "the workers to go")
    assert len(states(site, "dask-worker")) == 2


def test_snakemake_runs_a_workflow_and_sees_a_failure(site):
    (site.work / "Snakefile").write_text(SNAKEFILE)
    snakemake = "snakemake --executor slurm --jobs 2 --slurm-init-seconds-before-status-checks 1"
    site.sh(snakemake, timeout=400)
    assert site.text("total.txt") == "4 1\n9 1\n"
    assert "FAILED" in site.sh(f"{snakemake} never.txt", code=1, timeout=400).stderr
