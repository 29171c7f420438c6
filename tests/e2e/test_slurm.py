"""Slurm's scripts and commands on real nodes."""

import asyncio
import itertools
import os
import pty
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import bidwire
from bidwire.slurm.runtime.numbers import number_of
from tests.cluster import PATIENCE_S, until
from tests.e2e.scene import attempts, finish, look
from tests.e2e.slurm_site import Site

SUBMITIT = """
import submitit, time

class Counter(submitit.helpers.Checkpointable):
    saves = 0

    def __call__(self):
        while not self.saves:
            time.sleep(0.05)
        return self.saves

    def checkpoint(self):
        self.saves += 1
        return super().checkpoint()

executor = submitit.AutoExecutor("submitit")
executor.update_parameters(timeout_min=1, slurm_signal_delay_s=%d, slurm_partition="dev")
counting = executor.submit(Counter())
executor.update_parameters(timeout_min=5, slurm_signal_delay_s=90, slurm_array_parallelism=2, gpus_per_node=1)
squares = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
print(executor.cluster, [job.result() for job in squares], counting.result())
print(counting.job_id, squares[0].get_info()["NodeList"], "timed-out" in counting.stderr())
"""


@pytest.fixture(scope="module")
def site(module_cluster):
    return Site(module_cluster)


def ended(site, job):
    return look(site.cluster, "wait", job, PATIENCE_S)["state"]


def test_submitit_runs_an_array_and_requeues_a_job_at_its_time_limit(site):
    # A signal before its handler is there ends the job, as under Slurm. A busy machine gets a later one.
    for delay_s in 57, 40:
        (site.work / "user.py").write_text(SUBMITIT % delay_s)
        ran = subprocess.run(
            ["python", "user.py"], cwd=site.work, env=site.env, capture_output=True, text=True, check=False
        )
        if "User defined signal 2" not in ran.stderr:
            break
    assert ran.stdout.startswith("slurm [4, 9, 16] 1\n"), ran.stderr
    number, node, has_timed_out = ran.stdout.split()[-3:]
    assert (node in "ab", has_timed_out) == (True, "True")
    assert [state for _, state in finish(site.cluster, number)] == ["cancelled", "succeeded"]


def test_an_array_runs_a_copy_of_the_script_here_with_the_callers_environment(site):
    body = (
        'echo $SLURM_ARRAY_TASK_ID "$1" $HF_TOKEN $SLURM_GPUS_ON_NODE $PWD ${SLURM_NTASKS-none}; echo no >&2'
    )
    name = site.script(
        "array.sh", "-a 3,5 --gres=gpu:2 -o %x/%a.out -e %x/%a.err -J many", f"module load x\n{body}"
    )
    with mock.patch.dict(site.cluster.env, HF_TOKEN="hf_hidden"):
        job = site.submit("--at", "+1d", name, "two words")
    (site.work / name).unlink()
    with mock.patch.dict(os.environ, site.cluster.env), bidwire.Client() as client:
        client.update(job, at="now")
        spec = client.wait(job[:9], PATIENCE_S).spec
        assert client.stdout(job, 1).decode() == site.text("many/5.out")
    assert site.text("many/5.out") == f"5 two words hf_hidden 2 {site.work} none\n"
    assert site.text("many/3.err").endswith("module load x\nno\n")
    assert "hf_hidden" not in repr(spec)


def test_the_environment_opens_only_for_its_owners_jobs_and_gives_way_in_a_rerun(site):
    body = "echo $RATE $KEPT ${BIDWIRE_SBATCH_ENVIRONMENT-} $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE"
    name = site.work / site.script("rate.sh", f"-c1 --mem=1G -D {site.work}", body)
    admin = {"BIDWIRE_TOKEN": site.cluster.token("client", "ops", admin=True).encode()}
    with mock.patch.dict(os.environ, site.cluster.env, RATE="1", KEPT="kept"), bidwire.Client() as client:
        job = client.submit(name)
        job.wait(PATIENCE_S)
        assert (job.stdout(), client.secret_list()) == (b"1 kept 1 1024\n", [])
        client.secret_set("OTHER", "another")
        again = job.rerun(env={"RATE": "2"}, secrets=["OTHER"], cpu=3, memory="2GiB")
        again.wait(PATIENCE_S)
        assert again.stdout() == b"2 kept 3 2048\n"
    with mock.patch.dict(os.environ, site.cluster.env | admin), bidwire.Client() as client:
        with pytest.raises(bidwire.InputError, match="submit the script yourself"):
            client.rerun(job.id)
        with pytest.raises(bidwire.InputError, match="encrypted for another owner"):
            client.submit(client.spec(job.id))


def test_srun_spreads_tasks_over_the_nodes(site):
    body = """export MADE=here; cd /usr
        scontrol show hostnames $SLURM_JOB_NODELIST | xargs -n1 getent ahosts | grep -c STREAM
        srun -l sh -c 'echo $SLURM_NODEID $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS $MADE $PWD' |
            sort
        echo given | srun -n2 cat
        srun -N1 -n1 -w $(scontrol show hostnames | tail -1) printenv BIDWIRE_NODE_RANK
        srun -K sh -c '[ $SLURM_PROCID = 3 ] && exit 7; sleep 600' 2>/dev/null"""
    job = site.submit(site.script("wide.sh", "-N2 --ntasks-per-node=2 -c2 --gpus-per-task=1", body))
    assert (ended(site, job), attempts(site.cluster, job)[0]["exit_code"]) == ("failed", 7)
    tasks = [f"{rank}: {rank // 2} {rank % 2} {rank % 2} 2 here /usr" for rank in range(4)]
    assert site.text("wide.sh.out").splitlines() == ["2", *tasks, "given", "given", "1"]


def test_a_step_on_several_nodes_empties_just_the_files_that_it_writes(site):
    (site.work / "below").mkdir()
    for name in "kept.txt", "below/kept.txt", "own-0.txt", "own-1.txt":
        (site.work / name).write_text("old\n")
    body = "srun -D below -o kept.txt echo new; srun -o own-%t.txt -e errors.txt echo new"
    assert ended(site, site.submit(site.script("files.sh", "-N2", body))) == "succeeded"
    found = [site.text(name) for name in ("kept.txt", "below/kept.txt", "own-0.txt", "own-1.txt")]
    assert found == ["old\n", "new\nnew\n", "new\n", "new\n"]


def test_the_logs_go_on_after_a_script_has_emptied_its_output_file(site):
    body = "seq 100; until [ -e copied ]; do sleep 0.05; done; echo failed > /dev/stderr"
    job = site.submit(site.script("short.sh", "", body))
    with mock.patch.dict(os.environ, site.cluster.env), bidwire.Client() as client:
        until(lambda: site.text("short.sh.out") and client.stdout(job).endswith(b"100\n"), "the first lines")
        (site.work / "copied").touch()
        ended(site, job)
        assert client.stdout(job).endswith(b"100\nfailed\n")


def test_a_job_that_a_script_submits_gets_its_own_hostfile_and_what_the_script_set(site):
    show = "echo $OMPI_MCA_orte_default_hostfile $NCCL_SOCKET_IFNAME $OMP_NUM_THREADS"
    child = site.script("child.sh", "-N2", f"{show}; [ -e $OMPI_MCA_orte_default_hostfile ]")
    own = "NCCL_SOCKET_IFNAME=chosen OMP_NUM_THREADS=7"
    body = f"{own} sbatch --parsable -d afterok:$SLURM_JOB_ID {child}; {show}"
    assert ended(site, site.submit(site.script("parent.sh", "-N2", body))) == "succeeded"
    number, parents, *_ = site.text("parent.sh.out").split()
    assert ended(site, number) == "succeeded"
    hostfile, *chosen = site.text("child.sh.out").split()
    assert hostfile != parents and chosen == ["chosen", "7"]


def test_a_comma_in_brackets_is_an_arrays_and_any_other_parts_two_ids(site):
    submit = "sbatch --parsable -H -a 1-3 --wrap true"
    first, second = site.sh(f"{submit}; {submit}").stdout.split()
    site.sh(f"scancel '{first}_[1,3],{second}'")
    listing = site.sh(f"sacct -nP -o JobID,State -j '{first}_[1,2],{second}_1'").stdout
    assert listing.split() == [f"{first}_1|CANCELLED", f"{first}_2|PENDING", f"{second}_1|CANCELLED"]
    site.sh(f"scancel {first}")


def test_singletons_that_are_submitted_at_once_each_wait_for_those_before(site):
    site.sh("for _ in 1 2 3 4 5; do sbatch -H -J single -d singleton --wrap true & done; wait")
    with mock.patch.dict(os.environ, site.cluster.env), bidwire.Client() as client:
        jobs = client.jobs(name="single")
        waits_for = sorted(len(client.spec(job.id).after_any) for job in jobs)
        client.cancel_many(job.id for job in jobs)
    assert waits_for == [0, 1, 2, 3, 4]


@pytest.mark.anyio
async def test_arrays_that_are_submitted_at_once_share_no_number(cluster, monkeypatch):
    """A cluster's first numbers come from the home, and later ones follow its last job."""
    cluster.start_requester()
    submit, ranges, has_a_number = bidwire.AsyncClient._submit, [], asyncio.Event()

    async def late_submit(self, specs, chosen_id):
        has_a_number.set()
        await asyncio.sleep({2: 0.5, 3: 1, 4: 1, 20: 0}[specs[0].count])
        return await submit(self, specs, chosen_id)

    async def sbatch(client, *counts):
        for count in counts:
            (script := cluster.work / f"{count}.sh").write_text(f"#!/bin/sh\n#SBATCH -a 1-{count}\ntrue\n")
            first = number_of((await client.submit(script)).id)
            ranges.extend(range(first, first + count))

    monkeypatch.setattr(bidwire.AsyncClient, "_submit", late_submit)
    with mock.patch.dict(os.environ, cluster.env):
        async with bidwire.AsyncClient() as client:
            first = asyncio.create_task(sbatch(client, 2, 20))
            await has_a_number.wait()
            await asyncio.gather(first, sbatch(client, 3), sbatch(client, 4))
    assert len(set(ranges)) == 29


@pytest.mark.slow
def test_steps_side_by_side_take_turns_at_the_gpus(site):
    step = "mkdir held-$CUDA_VISIBLE_DEVICES && sleep 0.3 && rmdir held-$CUDA_VISIBLE_DEVICES && echo ok"
    body = f"""for _ in 1 2 3; do srun -n1 -G1 sh -c '{step}' & done; wait
        unset ${{!SLURM_*}}; PATH=/bin bash -c 'srun -n1 echo found'"""
    assert ended(site, site.submit(site.script("turns.sh", "-n4 -G2", body))) == "succeeded"
    assert site.text("turns.sh.out") == "ok\nok\nok\nfound\n"


def test_the_daily_commands(site):
    held = site.script(
        "held.sh", "-a 1-4%1 -J daily", "trap 'echo saved; exit' TERM; echo began; sleep 600 & wait"
    )
    number = site.sh(f"sbatch --parsable {held}").stdout.strip()
    later = site.sh(f"sbatch -d afterany:{number} -o later.out --wrap 'exit 3'").stdout
    assert later == f"Submitted batch job {int(number) + 4}\n"
    later = later.split()[-1]
    site.see("held.sh.out", "began")
    assert site.sh("squeue --noheader -o '%i %t %r' -t pd,r -u $(id -un)").stdout.splitlines() == [
        f"{number}_[2-4%1] PD JobArrayTaskLimit",
        f"{later} PD Dependency",
        f"{number}_1 R None",
    ]
    site.sh(f"scancel {number}_[2-4] {number}_1")
    ended(site, later)
    assert site.sh(
        f"sacct -nP -o JobID,State,ExitCode -j {int(number) + 2},{number}_1,{later}"
    ).stdout.split() == [
        f"{number}_1|CANCELLED|0:15",
        f"{number}_2|CANCELLED|0:0",
        f"{later}|FAILED|3:0",
    ]
    assert "CANCELLED AT" in site.text("held.sh.out")
    assert site.text("held.sh.out").endswith("saved\n")
    assert site.sh("sinfo -o '%P %D %G'").stdout == "PARTITION NODES GRES\ndefault* 2 gpu:T4:2\n"
    assert "--steps is not an option" in site.sh("squeue --steps", code=1).stderr


def test_an_element_that_cancels_itself_leaves_the_others(site):
    body = "echo $SLURM_JOB_ID; [ $SLURM_ARRAY_TASK_ID = 2 ] || { scancel $SLURM_JOB_ID; sleep 600; }"
    job = site.submit(site.script("quit.sh", "-a 1-2%1", body), "an argument")
    ended(site, job)
    status = look(site.cluster, "status", job)
    assert [task["state"] for task in status["tasks"]] == ["cancelled", "succeeded"]
    assert site.text("quit.sh.out") == f"{job[:9]}\n"
    assert re.search("command +quit.sh 'an argument'", site.cluster.cli("status", job).stdout)


def test_signals_pass_input_that_no_task_reads(site):
    task = "trap 'echo poked; exit' USR1; echo began; sleep 600 & wait"
    job = site.submit(site.script("deaf.sh", "-N2", f'yes | srun bash -c "{task}"'))
    site.see("deaf.sh.out", "began\nbegan\n")
    site.sh(f"scancel --signal=TERM --state=PENDING {job[:9]}; scancel --signal=USR1 {job[:9]}")
    assert (ended(site, job), site.text("deaf.sh.out")) == ("succeeded", "began\nbegan\npoked\npoked\n")


def test_a_colleagues_script_is_confined_and_told_when_no_node_sees_its_folder(site):
    if look(site.cluster, "nodes")[0]["cannot_confine"]:
        pytest.skip("this machine cannot confine tasks")
    (folder := site.work / "adas").mkdir()
    (folder / "data").write_text("uploaded\n")
    body = """cd $SLURM_SUBMIT_DIR; srun cat data; echo $MINE ${BIDWIRE_TOKEN-}
        touch ~/home && scancel $SLURM_JOB_ID; echo on"""
    (folder / "job.sh").write_text(f"#!/bin/sh\n#SBATCH -N2\n{body}")
    env = {"BIDWIRE_TOKEN": site.cluster.token("client", "ada").encode(), "MINE": "mine"}
    ran = site.cluster.cli("run", "--upload", ".", "job.sh", env=env, cwd=folder, code=143)
    assert ran.stdout.startswith("uploaded\nuploaded\nmine\nscancel: error: this task has no Bidwire client")
    assert not ran.stdout.endswith("on\n")
    job = site.cluster.cli("submit", "job.sh", env=env, cwd=folder).stdout.strip()
    until(lambda: "--shared-path" in site.sh(f"squeue -j {job[:9]}").stdout, "the advice")
    look(site.cluster, "cancel", job)


@pytest.mark.slow
def test_scripts_submitted_at_once_get_numbers_that_do_not_overlap(site):
    name = site.work / site.script("many.sh", "-a 0-2 --hold", "true")
    with (
        mock.patch.dict(os.environ, site.cluster.env),
        bidwire.Client() as client,
        ThreadPoolExecutor(8) as threads,
    ):
        jobs = list(threads.map(lambda _: client.submit(name), range(16)))
        for job in jobs:
            job.cancel()
    numbers = sorted(int(job.id[:9]) for job in jobs)
    assert all(later - earlier >= 3 for earlier, later in itertools.pairwise(numbers))


@pytest.mark.slow
def test_a_script_that_traps_its_early_signal_requeues_itself_across_nodes(site):
    body = """trap 'scontrol requeue $SLURM_JOB_ID' USR1; echo run ${SLURM_RESTART_COUNT-0}
        [ -n "$SLURM_RESTART_COUNT" ] || { srun sleep 600 & wait; }"""
    job = site.submit(site.script("again.sh", "-N2 -t 1 --signal=B:USR1@58 --open-mode=append", body))
    assert [state for _, state in finish(site.cluster, job)] == ["cancelled", "succeeded"]
    assert [line for line in site.text("again.sh.out").splitlines() if line.startswith("run")] == [
        "run 0",
        "run 1",
    ]


@pytest.mark.slow
def test_signals_reach_every_nodes_tasks_and_they_may_save_at_the_time_limit(site):
    task = """trap 'echo poked' USR1; trap 'sleep 1; echo saved >> saves; exit' TERM
        echo began; while :; do sleep 0.1; done"""
    job = site.submit(site.script("limit.sh", "-N2", f'srun bash -c "{task}" 2>/dev/null; echo went on'))
    site.see("limit.sh.out", "began\nbegan\n")
    site.sh(f"scancel --signal=USR1 {job[:9]}")
    site.see("limit.sh.out", "poked\npoked\n")
    site.sh(f"scontrol requeue {job[:9]}")
    until(
        lambda: len(attempts(site.cluster, job)) == 2 and "poked" not in site.text("limit.sh.out"),
        "a new start",
    )
    site.see("limit.sh.out", "began\nbegan\n")
    site.cluster.cli("update", job, "--timeout", "8s")
    assert ended(site, job) == "failed"
    assert (site.text("saves"), "went on" in site.text("limit.sh.out")) == ("saved\n" * 4, False)
    assert site.sh(f"sacct -nXj {job[:9]} -o state").stdout.split() == ["TIMEOUT"]


@pytest.mark.slow
def test_a_held_job_is_changed_and_released_and_a_singleton_waits_for_it(site):
    first = site.sh(
        "sbatch --parsable -H -J one -t 5 -o one.out --wrap 'sbatch -Q -o in.out --wrap \"echo in\"'"
    )
    first = first.stdout.strip()
    second = site.sh("sbatch --parsable -J one -d singleton -o /dev/null --wrap true").stdout.strip()
    site.sh(f"scontrol update JobId={first} TimeLimit=+1:00:00")
    assert site.sh("squeue -h -n one -o '%r %l'").stdout == "JobHeldUser 1:05:00\nDependency UNLIMITED\n"
    assert f"StdOut={site.work}/one.out" in site.sh(f"scontrol show job {first}").stdout
    site.sh(f"scontrol release {first}")
    assert ended(site, second) == "succeeded"
    site.see("in.out", "in\n")
    assert f"{second} CD\n" in site.sh("squeue --noheader -o '%i %t' -t all -u $(id -un)").stdout
    site.sh("sbatch --wait -o /dev/null --wrap 'exit 9'", code=9)
    site.sh("scancel -u ''", code=1)


@pytest.mark.slow
def test_srun_outside_a_job_makes_one_and_passes_input_or_a_terminal(site):
    assert sorted(site.sh("echo hi | srun -N2 -l cat").stdout.splitlines()) == ["0: hi", "1: hi"]
    site.sh("srun sh -c 'exit 5'", code=5)
    ours, theirs = pty.openpty()
    command = ["srun", "--gres=gpu:1", "--pty", "sh", "-c", "tty; srun printenv SLURM_GPUS_ON_NODE"]
    subprocess.run(
        command, cwd=site.work, env=site.env, stdin=theirs, stdout=theirs, timeout=PATIENCE_S, check=True
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as screen:
        name, gpus = screen.read(1000).split()
    assert (name.startswith(b"/dev/pts/"), gpus) == (True, b"1")
