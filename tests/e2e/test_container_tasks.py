"""What a task finds in its container, and how it is stopped there."""

import os
import pwd

import pytest

from bidwire_shared.model.job import Mount
from bidwire_shared.model.resources import Resources
from tests.cluster import until
from tests.e2e.errands import errands, inline  # noqa: F401
from tests.podman import IMAGE, busybox_tree, podman  # noqa: F401

# Saves on a signal, if its worker and its stdout are still there. It is no shell by name, as Python is none.
TRAINER = b"""#!/bin/busybox sh
trap 'asked=1' $1
sleep 600 &
echo ready
until [ "$asked" ]; do sleep 0.05; done
sleep 0.5
grep -q '^State:.S' /proc/$!/status && echo saved
"""


@pytest.fixture(scope="module")
def site(podman, errands):  # noqa: F811
    errands.cluster.env |= podman.env
    errands.podman, errands.data = podman, errands.cluster.folder / "data"
    errands.data.mkdir()
    flags = f"--allow-path={errands.data}", "--container-flag=--network=none --env OWNERS=flag"
    errands.add_node("a", *flags, engines=["container"])
    errands.defaults = {"engine": "container", "image": IMAGE, "select": "name=a"}
    return errands


def output(site, job):
    assert (site.end(job).exit_code, site.end(job).error) == (0, None)
    return job.stdout().decode()


def declined(site, job, words):
    until(lambda: words in site.cluster.cli("why", job.id).stdout, f"a node to say {words}")
    job.cancel()


def test_variables_come_from_the_job_then_the_image_then_the_defaults(site):
    changes = "--change=ENV PATH=/bin", "--change=ENV MKL_NUM_THREADS=7"
    site.podman("import", *changes, "-", "localhost/tuned", stdin=busybox_tree())
    job = site.submit(
        'echo "$PATH $OMP_NUM_THREADS $MKL_NUM_THREADS $OPENBLAS_NUM_THREADS $PYTHONUNBUFFERED $OWNERS";'
        " cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>&-; true",
        image="localhost/tuned",
        env={"PATH": "/opt/x:${PATH}", "OPENBLAS_NUM_THREADS": "5"},
        env_templates=("PATH",),
        resources=Resources(2000),
    )
    variables, *threads = output(site, job).splitlines()
    assert variables == "/opt/x:/bin 2 7 5 1 flag"
    # Under Docker it is systemd's default, which follows the machine's memory.
    assert set(threads) <= {"max"} or site.podman.client == "docker"


def test_values_of_any_shape_arrive_whole_and_show_on_no_command_line(site):
    secret = os.urandom(8).hex()
    env = {"KEY": f"-----\n{secret}'\"$(id)\\\r\nOTHER=b\n\n", "LONG": "x" * 70_000}
    job = site.submit('printf "%s|%s|%s|" "$KEY" "$OTHER" "$LONG"; echo ready; sleep 600', env=env)
    site.printed(job, "ready")
    assert not site.cluster.processes_with(secret)
    assert job.stdout().decode() == f"{env['KEY']}||{env['LONG']}|ready\n"
    job.cancel()
    site.end(job)


def test_a_block_or_a_script_without_its_executable_bit_runs_by_its_first_line(site):
    script = '#!/bin/awk -f\nBEGIN { print "awk" ARGV[1] }\n'
    (site.data / "script").write_text(script)
    block = site.submit(script)
    file = site.submit(command=("/s", " a b"), mounts=(Mount(f"{site.data}/script", "/s", True),))
    line = site.submit("./s c; echo d", inputs=(inline("s", script.encode()),))
    assert [output(site, job) for job in (block, file, line)] == ["awk\n", "awk a b\n", "awkc\nd\n"]


def test_merged_output_keeps_its_order(site):
    job = site.submit("for n in $(seq 1 2 200); do echo $n; echo $((n + 1)) >&2; done", merge_output=True)
    assert output(site, job).split() == [str(n) for n in range(1, 201)]


def test_an_image_without_a_shell_runs_and_is_stopped(site):
    tree = busybox_tree(without="sh")
    site.podman("import", "--change=ENV PATH=/bin", "-", "localhost/bare", stdin=tree)
    script = "trap 'exit 9' USR1; echo ready; sleep 600 & wait"
    job = site.submit(
        command=("ash", "-c", script), image="localhost/bare", stop_signal="USR1", kill_grace_s=3600
    )
    site.printed(job, "ready")
    job.cancel()
    assert site.end(job).exit_code == 9


@pytest.mark.parametrize(
    ("fields", "signal"),
    [
        ({"command": ("./trainer", "INT")}, "INT"),
        ({"script": "true\n./trainer TERM\necho went on"}, "TERM"),
        ({"script": "./trainer USR1 | tee log"}, "USR1"),
    ],
)
def test_a_trainer_saves_with_its_worker_and_its_pipe(site, fields, signal):
    (site.data / "trainer").write_bytes(TRAINER)
    (site.data / "trainer").chmod(0o755)
    mounts = (Mount(f"{site.data}/trainer", "/app/trainer"),)
    job = site.submit(**fields, mounts=mounts, workdir="/app", stop_signal=signal, kill_grace_s=3600)
    site.printed(job, "ready")
    job.cancel()
    site.end(job)
    assert (job.stdout(), site.podman.containers(job.id)) == (b"ready\nsaved\n", [])


def test_a_command_that_handles_no_signal_ends_at_once_also_when_the_runtime_stops_it(site):
    command = ("sh", "-c", "echo ready; exec sleep 600")
    cancelled, stopped = (site.submit(command=command, kill_grace_s=3600) for _ in range(2))
    for job in cancelled, stopped:
        site.printed(job, "ready")
    cancelled.cancel()
    site.podman("kill", "--signal=TERM", *site.podman.containers(stopped.id))
    assert [site.end(job).exit_code for job in (cancelled, stopped)] == [143, 143]


def test_a_mount_is_seen_in_place_and_is_neither_counted_nor_removed(site):
    folder = site.data / "set"
    folder.mkdir()
    (folder / "big").write_bytes(b"x" * 2**24)
    (site.data / "link").symlink_to("set")
    job = site.submit(
        "wc -c < /ro/big; touch /ro/no 2>&-; exec 4>> out/set/big;"
        " echo new > out/set/new; echo 1 > out/a; sleep 1",
        mounts=(Mount(f"{site.data}/link", "/ro", True), Mount(str(folder), "/bidwire/out/set")),
        outputs=("out",),
        resources=Resources(disk_bytes=2**22),
    )
    assert (output(site, job), site.results(job)) == (f"{2**24}\n", {"0/out/a": "1\n"})
    site.wait_until_tidy("a")
    assert {path.name: path.stat().st_size for path in folder.iterdir()} == {"big": 2**24, "new": 4}


def test_a_node_declines_a_mount_that_it_lacks_or_has_not_opened(site):
    (site.data / "out").symlink_to(site.cluster.work)
    for source, words in [
        (site.cluster.work, "--allow-path does not cover the mount"),
        (site.data / "out", "a link on its way leads out"),
        (site.data / "absent", "has no file or folder"),
    ]:
        declined(site, site.submit("true", mounts=(Mount(str(source), "/in"),)), words)


def test_a_temporary_cluster_mounts_any_folder(cluster, podman, tmp_path):  # noqa: F811
    (tmp_path / "a").write_text("here\n")
    words = "run", "--image", IMAGE, "--mount", f"{tmp_path}:/in:ro", "--", "cat", "/in/a"
    assert cluster.cli(*words, env=podman.env).stdout == "here\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="--run-as needs root")
def test_the_tasks_user_has_a_name_and_a_home_that_counts_against_its_disk(site):
    agent = site.add_node("guarded", "--run-as=nobody", engines=["container"])
    fields = {"select": "name=guarded", "resources": Resources(disk_bytes=2**22)}
    job = site.submit('id -u; id -un; echo "$USER"; mkdir ~/.cache && [ ~nobody = "$HOME" ]', **fields)
    assert output(site, job).split() == [str(pwd.getpwnam("nobody").pw_uid), "nobody", "nobody"]
    greedy = site.submit("head -c 9000000 /dev/zero > ~/big; sleep 600", **fields)
    assert "out of disk" in site.end(greedy).error
    site.wait_until_tidy("guarded")
    agent.stop()
