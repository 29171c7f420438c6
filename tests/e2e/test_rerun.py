"""`rerun`, a job's commit, and `get --code`."""

import contextlib
import os
import shutil

import pytest

import bidwire
from tests.cluster import PATIENCE_S, until
from tests.e2e.scene import start
from tests.repository import commit, git, repository


@pytest.fixture(scope="module")
def shared(module_cluster):
    return start(module_cluster, a="--cpu 8 --trust ada --trust bo")


@pytest.fixture(scope="module")
def clients(shared):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(bidwire.Client(shared.login("client", name), patience_s=PATIENCE_S))
            for name in ("ada", "bo")
        ]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(repository(tmp_path / "project", {"train.sh": "echo first $*", "conf/a": "a"}))
    return tmp_path / "project"


def printed(job):
    status = job.wait(PATIENCE_S)
    assert status.state == "succeeded", status.reason
    return [job.stdout(task.index).decode().strip() for task in status.tasks]


def test_a_sweep_runs_again_from_its_stored_code_after_the_folder_has_gone(shared, project, tmp_path):
    head, large = git(project, "rev-parse", "HEAD"), os.urandom(3_000_000)
    (project / "data").write_bytes(large)
    flags = "--name=sweep", "--upload=.", "--matrix=lr=1,2", "--matrix=seed=7"
    old = shared.cli(
        "submit", *flags, "--", "sh", "train.sh", "{{lr}}", "{{seed}}", cwd=project
    ).stdout.strip()
    shared.cli("wait", old)
    os.chdir(tmp_path)
    shutil.rmtree(project)
    new = shared.cli("rerun", "sweep", "--matrix", "lr=3", "--cpu", "2").stdout.strip()
    assert new != old and shared.cli("logs", new, "-f").stdout == "first 3 7\n"
    assert f"{head} (dirty)\n" in shared.cli("status", "sweep").stdout
    other = shared.json("rerun", old, "--task=1", "--", "echo", "--name", "{{lr}}{{seed}}")["id"]
    assert shared.cli("logs", other, "-f").stdout == "--name 27\n"
    assert "Put -- before" in shared.cli("rerun", old, new, code=2).stderr

    assert shared.cli("get", old, "--code").stdout == "code\n"
    code = shared.work / "code"
    assert sorted(os.listdir(code)) == ["conf", "data", "train.sh"] and (code / "data").read_bytes() == large
    assert "--force" in shared.cli("get", old, "--code", code=2).stderr


def test_a_job_without_an_upload_runs_its_folder_as_it_is_now_and_says_so(clients, project, monkeypatch):
    old = clients[0].submit(["sh", "train.sh"])
    assert printed(old) == ["first"]
    assert old.status().spec.git == bidwire.GitState(git(project, "rev-parse", "HEAD"))
    head = commit(project, {"train.sh": "echo second"})
    monkeypatch.chdir("/")
    with pytest.warns(UserWarning, match=f"runs what is there now: {head}"):
        new = old.rerun()
    assert printed(new) == ["second"] and new.status().spec.git == bidwire.GitState(head)
    with pytest.raises(bidwire.InputError, match="no code stored"):
        new.get_code(project / "code")


def test_it_waits_only_for_what_is_still_to_come(clients):
    ada = clients[0]
    done, later = ada.submit(["true"]), ada.submit(["true"], at="+1d")
    old = ada.submit(["true"], after=[done, later], after_any=[done])
    done.wait(PATIENCE_S)
    done.rm()
    assert ada.spec(old.rerun()).after == (later.id,)
    assert ada.spec(later.rerun()).start_at == ada.spec(later).start_at
    later.cancel()
    with pytest.raises(bidwire.InputError, match="did not succeed"):
        old.rerun()
    assert printed(old.rerun("echo free", after="none")) == ["free"]
    with pytest.warns(UserWarning, match="runs its job once"):
        assert printed(ada.submit("echo now", cron="@yearly").rerun()) == ["now"]


def test_anothers_job_needs_sharing_and_the_callers_own_values(clients, project):
    ada, bo = clients
    for client in clients:
        client.secret_set("KEY", f"key of {client.identity}")
    script = 'sh train.sh $WORD $(cat in/a); [ "$KEY" = "key of bo" ]'
    files = {"upload": ".", "inputs": ["in/=upload:conf/a"]}
    old = ada.submit(script, env={"WORD": "private"}, secrets=["KEY"], **files)
    for call in bo.rerun, bo.get_code:
        with pytest.raises(bidwire.InputError, match="bidwire share"):
            call(old)
    old.share()
    with pytest.raises(bidwire.InputError, match="--env WORD=VALUE --secret KEY"):
        bo.rerun(old)
    new = bo.rerun(old, env={"WORD": "mine"}, secrets=["KEY"])
    assert printed(new) == ["first mine a"]
    assert (new.status().owner, new.status().spec.git) == ("bo", old.status().spec.git)
    assert (bo.get_code(old, project.parent / "code") / "in" / "a").read_text() == "a"


def test_an_upload_that_has_gone_is_an_error_at_once(cluster, project):
    start(cluster, 'keep_files_for = "1s"', a="--cpu 1")
    old = cluster.cli("submit", "--upload=.", "--", "true", cwd=project).stdout.strip()
    cluster.cli("wait", old)
    said = until(lambda: cluster.cli("rerun", old, "--dry-run", code=None).stderr, "the upload to go")
    assert "no longer has" in said and "give it again with --upload" in said
    cluster.cli("rerun", old, code=125)
    assert len(cluster.json("jobs")) == 1
    cluster.cli("wait", cluster.cli("rerun", old, "--upload=.", cwd=project).stdout.strip())


def test_a_file_of_today_goes_on_top_and_requirements_come_as_they_were(clients, project):
    ada, bo = clients
    (project / "requirements.txt").write_text("# nothing to fetch")
    old = ada.submit(
        'sh train.sh $(cat conf/a); [ -n "$VIRTUAL_ENV" ]', upload=".", requirements="requirements.txt"
    )
    old.share()
    (project / "requirements.txt").unlink()
    (project / "conf/a").write_text("b")
    (project / "train.sh").write_text("echo second")
    assert printed(old.rerun(upload="conf/a")) == ["first b"]
    assert printed(bo.rerun(old)) == ["first a"]
    old.get_code(".", force=True)
    assert [(project / name).read_text() for name in ("conf/a", "train.sh")] == ["a", "echo first $*"]
