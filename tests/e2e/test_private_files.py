"""One client's uploads, downloads and results, as another client and an admin meet them."""

# ruff: noqa: F811

import hashlib
import os
from unittest import mock

import anyio
import msgspec
import pytest

import bidwire
from bidwire.client import results
from tests.cluster import PATIENCE_S
from tests.e2e.scene import start
from tests.file_servers import web  # noqa: F401


@pytest.fixture(scope="module")
def lab(module_cluster):
    return start(module_cluster, a="--allow-url 127.0.0.1")


@pytest.fixture(scope="module")
def tokens(lab):
    return {name: {"BIDWIRE_TOKEN": lab.token("client", name).encode()} for name in ("ada", "bob")}


def run_as(lab, token, job, **fields):
    """The job as it was sent, and its error."""
    with mock.patch.dict(os.environ, lab.env | token), bidwire.Client(patience_s=PATIENCE_S) as client:
        spec = client.upload(job, **fields)
        (submitted := client.submit(spec)).wait(PATIENCE_S)
        return spec, client.status(submitted.id).tasks[0].attempts[-1].error


def test_only_the_owner_and_an_admin_get_a_result_until_it_is_shared(lab, tokens):
    job = lab.cli("submit", "--output=out", "--shell", "echo mine > out", env=tokens["ada"]).stdout.strip()
    lab.cli("wait", job)
    assert "belongs to ada" in lab.cli("get", job, "-o", "bob", env=tokens["bob"], code=2).stderr
    assert not (lab.work / "bob" / "0").exists()
    lab.cli("get", job, "-o", "ada", env=tokens["ada"])
    lab.cli("get", job, "-o", "admin")
    lab.cli("share", job, env=tokens["ada"])
    lab.cli("get", job, "-o", "bob", env=tokens["bob"])
    assert {(lab.work / name / "0" / "out").read_text() for name in ("ada", "admin", "bob")} == {"mine\n"}


def test_an_admins_get_outlasts_two_changes_of_the_requester(lab, tokens, monkeypatch):
    job = lab.cli("submit", "--output=out", "--shell", "echo mine > out", env=tokens["ada"]).stdout.strip()
    lab.cli("wait", job)
    restarts, receive = [lambda: (lab.requester.stop(), lab.requester.start())] * 2, results.receive_folder

    async def receive_after_a_restart(*arguments):
        if restarts:
            await anyio.to_thread.run_sync(restarts.pop())
        await receive(*arguments)

    monkeypatch.setattr(results, "receive_folder", receive_after_a_restart)
    with mock.patch.dict(os.environ, lab.env), bidwire.Client(patience_s=PATIENCE_S) as client:
        (folder,) = client.get(job, lab.work / job)
    assert not restarts and (folder / "out").read_text() == "mine\n"


def test_anothers_upload_comes_neither_from_the_store_nor_from_the_cache(lab, tokens):
    (lab.work / "notes").write_text("private")
    spec, error = run_as(lab, tokens["ada"], ["cat", "notes"], upload=[str(lab.work / "notes")])
    assert error is None
    assert "only for its sender's jobs" in run_as(lab, tokens["bob"], spec)[1]


def test_a_checksum_does_not_bring_anothers_download_from_the_cache(lab, tokens, web):
    web.pages["/signed"] = b"private"
    item = {"source": f"{web.url}/signed", "target": "data", "sha256": hashlib.sha256(b"private").hexdigest()}
    spec, error = run_as(lab, tokens["ada"], ["cat", "data"], inputs=[item])
    assert error is None
    unsigned = msgspec.structs.replace(spec.inputs[0], source=f"{web.url}/unsigned")
    spec = msgspec.structs.replace(spec, inputs=(unsigned,))
    assert run_as(lab, tokens["ada"], spec)[1] is None
    assert "404" in run_as(lab, tokens["bob"], spec)[1]
