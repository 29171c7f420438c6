"""`bidwire web` on a real cluster: every page and action in Chromium, and the API as a script uses it."""

import base64
import io
import re
import signal
import socket
import zipfile
from pathlib import Path

import jsonschema
import pytest
import urllib3
from playwright.sync_api import expect

import bidwire
from tests.browser import CHROMIUM, Dashboard, open_browser
from tests.cluster import PATIENCE_S, until

MARKUP = "<img src=x onerror=alert(1)><b>bold"
expect.set_options(timeout=PATIENCE_S * 500)


@pytest.fixture(scope="module")
def lab(module_cluster):
    """The dashboard `web` is the admin's, and `bo` that of a client."""
    lab = module_cluster
    lab.start_requester("", wait=False)
    lab.add_node("big", "--cpu", 16, "--gpus", "2xA100:80GiB", "--trust", "*", wait=False)
    lab.add_node("small", "--cpu", 16, "--gpus", "1xT4:16GiB", "--label", "zone=eu", wait=False)
    token = lab.token("client", "bo").encode()
    for daemon in lab.daemons:
        daemon.wait_ready()
    started = [lab.popen("web", "--port", 0, "--no-open", env=env) for env in ({}, {"BIDWIRE_TOKEN": token})]
    lab.web, lab.bo = map(Dashboard, started)
    with bidwire.Client(lab.url) as lab.client:
        yield lab


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    with open_browser() as browser, browser.new_context() as context:
        yield context


@pytest.fixture
def page(lab, browser):
    """`page.open(path)` shows that view. No script may fail, break the policy, or ask another server."""
    page, faults = browser.new_page(), []
    origins = f"{lab.web.origin}/", f"{lab.bo.origin}/"
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(origins) or faults.append(request.url))

    def show(path, web=lab.web):
        if page.url.startswith(f"{web.origin}/"):
            # As a link does it, which is far cheaper than loading the page.
            page.evaluate(
                "to => {history.pushState(null, '', to); dispatchEvent(new Event('popstate'))}", path
            )
        else:
            page.goto(f"{web.origin}{path}{'?&'['?' in path]}token={web.token}")

    page.open = show
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def submit(lab):
    """What still runs afterwards is ended."""
    yield lab.client.submit
    lab.client.wait_many([change.job for change in lab.client.cancel_all(force=True)])


def ended(job):
    job.wait(PATIENCE_S)
    return job


def running(job):
    until(lambda: all(task.attempts and task.attempts[-1].started_at for task in job.status().tasks))
    return job


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).last.click()


def downloaded(page, name):
    with page.expect_download() as download:
        press(page, name)
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


# In the browser.


def test_the_map_shows_who_holds_each_gpu_and_what_is_stranded(lab, page, submit):
    job = running(submit("sleep 600", name="holder", gpu=0.7, gpu_model="T4"))
    page.open("/")
    expect(page.locator(".stat", has_text="GPUs held")).to_contain_text("0.7of 3")
    expect(page.locator(".stat", has_text="GPUs stranded")).to_contain_text("of 2.3 free")
    small = page.locator(".node", has_text="small")
    expect(small.locator(".stranded")).to_have_count(1)
    assert "token" not in page.url

    follow(page, "Day")
    page.get_by_role("img", name="GPUs held").hover()
    expect(page.locator(".readout")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("holder")
    expect(page.locator(".node")).to_have_count(1)
    page.reload()
    expect(page.locator(".node")).to_have_count(1)
    small.get_by_title(f"holder · {lab.client.identity} · 0.7 GPU").click()
    expect(page).to_have_url(f"{lab.web.origin}/jobs/{job.id}")


def test_an_admin_drains_and_resumes_a_node_by_keyboard(lab, page):
    def state():
        return next(node.state for node in lab.client.nodes() if node.name == "small")

    page.open("/nodes/small")
    page.get_by_role("button", name="Drain").press("Enter")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".heading")).to_contain_text("Draining")
    assert state() == "draining"
    press(page, "Resume")
    expect(page.locator(".heading")).to_contain_text("Ready")
    assert state() == "ready"


def test_jobs_are_searched_filtered_and_paged(lab, page, submit):
    jobs = lab.client.submit_many({"command": "true", "name": f"paged-{n}", "at": "+9h"} for n in range(52))
    jobs[7].cancel()
    page.open("/jobs")
    page.get_by_role("searchbox").fill("PAGED-")
    expect(page).to_have_url(re.compile("q=PAGED-"))
    follow(page, "Older")
    rows = page.locator(".job-title bdi")
    expect(rows).to_have_text(["paged-1", "paged-0"])
    follow(page, "Cancelled")
    expect(rows).to_have_text(["paged-7"])
    page.get_by_label("Submitted").select_option("Last hour")
    page.get_by_label("Owner", exact=True).select_option("Mine")
    expect(rows).to_have_text(["paged-7"])
    follow(page, "Failed")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.go_back()
    expect(rows).to_have_text(["paged-7"])


def test_the_form_checks_a_job_as_the_command_line_does_and_submits_it(lab, page):
    page.open("/submit")
    page.get_by_label("Command").fill('echo "$GREETING {{who}}"')
    page.get_by_label("Memory", exact=True).fill("lots")
    said = lab.cli("submit", "--memory", "lots", "true", code=2).stderr.partition("--memory: ")[2].strip()
    expect(page.get_by_role("alert")).to_have_text(f"Memory: {said}")
    expect(page.get_by_label("Memory", exact=True)).to_have_attribute("aria-invalid", "true")

    page.get_by_label("Memory", exact=True).fill("1GiB")
    page.get_by_label("Variables").fill("not_set_here")
    expect(page.get_by_role("alert")).to_contain_text("Variables: not_set_here")
    page.get_by_label("Variables").fill("GREETING=a=b")
    page.get_by_label("Sweep").fill("who=ada,bo")
    expect(page.locator(".command")).to_contain_text("--matrix who=ada,bo")
    press(page, "Submit")
    expect(page.locator(".heading")).to_contain_text("Succeeded")
    assert lab.client.stdout(page.url.rpartition("/")[2], 1) == b"a=b bo\n"
    expect(page.locator("main")).to_contain_text("GREETING")
    expect(page.locator("main")).not_to_contain_text("a=b")


def test_a_waiting_job_leads_with_why_and_is_updated_cancelled_retried_and_rerun(lab, page, submit):
    job = submit("echo $WORD", name="stuck", gpu=5, env={"WORD": "first"})
    page.open(f"/jobs/{job.id}")
    expect(page.locator(".heading + .callout")).to_contain_text("Why it waitsNo node could ever take it")
    expect(page.locator(".causes")).to_contain_text("small")

    press(page, "Update")
    page.get_by_label("Priority").fill("high")
    press(page, "Update")
    expect(page.get_by_role("alert")).to_contain_text("whole number")
    page.get_by_label("Priority").fill("7")
    press(page, "Update")
    expect(page.get_by_role("status")).to_contain_text("The job is updated")
    assert job.status().spec.priority == 7

    press(page, "Cancel")
    press(page, "Cancel the job")
    expect(page.locator(".heading")).to_contain_text("Cancelled")

    press(page, "Retry")
    page.get_by_label("GPUs", exact=True).fill("1")
    press(page, "Retry")
    expect(page.locator(".heading")).to_contain_text("Succeeded")

    press(page, "Rerun")
    page.get_by_label("Variables").fill("WORD=second")
    press(page, "Rerun")
    expect(page).not_to_have_url(re.compile(job.id))
    assert ended(lab.client.job(page.url.rpartition("/")[2])).stdout() == b"second\n"


def test_no_view_of_a_job_shows_what_may_be_secret(page, submit):
    inputs = ["a=https://me:hunter2@127.0.0.1:1/a?key=hunter2", {"data": "hunter2", "target": "b"}]
    job = submit("true", at="+9h", inputs=inputs, env={"KEY": "hunter2"})
    page.open(f"/jobs/{job.id}")
    press(page, "Rerun")
    expect(page.locator("#field-inputs")).to_have_attribute("placeholder", "https://127.0.0.1:1/a, b")
    expect(page.locator(".facts")).to_contain_text("KEY")
    assert "hunter2" not in page.content()


def test_a_progress_bar_stays_at_the_end_of_a_log_and_loses_nothing_that_follows(page):
    page.open("/jobs")
    read = """async (chunks) => {
        const { LogText } = await import(document.querySelector("link[href$='log_text.js']").href);
        const log = new LogText(30), ends = { stdout: 0, stderr: 0 };
        for (const [stream, text] of chunks) {
            log.add({ stream, offset: ends[stream], data: btoa(text) });
            ends[stream] += text.length;
        }
        return log.blocks().map((block) => block.text).join("");
    }"""
    bar = [("stderr", "1%"), ("stdout", "step\n"), ("stderr", "\r2%")]
    assert page.evaluate(read, bar) == "step\n2%\n"
    assert page.evaluate(read, [*bar, ("stdout", "step\n" * 9), ("stderr", " Killed\n")]).endswith(
        "2% Killed\n"
    )


def test_markup_in_a_name_a_parameter_and_output_stays_text(lab, page, submit):
    script = r"""echo "$TEXT"; printf '1%%\r\033[31m99%%\033[0m\n' >&2; exit 3"""
    job = ended(submit(script, name=MARKUP, env={"TEXT": "{{x}}"}, matrix={"x": [MARKUP, "b"]}))
    for path in "/jobs", f"/jobs/{job.id}", f"/auctions?job={job.id}", f"/jobs/{job.id}/logs":
        page.open(path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0
    expect(page.locator(".log .stdout")).to_contain_text(MARKUP)
    expect(page.locator(".log .stderr")).to_have_text("99%")
    expect(page).to_have_title(f"{MARKUP} · Bidwire")


def test_a_log_opens_at_its_end_and_follows_through_a_restart_of_the_requester(lab, page, submit, tmp_path):
    script = f"seq 200000; until test -e {tmp_path}/go; do sleep 0.05; done; echo après; sleep 600"
    job = submit(script)
    until(lambda: b"".join(piece.data for piece in job.logs(tail=1)) == b"200000\n")
    page.open(f"/jobs/{job.id}/logs")
    log = page.locator(".log")
    expect(log).to_contain_text("This is the end of a longer output")
    assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 2

    lab.requester.kill()
    try:
        expect(page.get_by_role("alert")).to_contain_text("The cluster does not answer")
        expect(log).to_contain_text("200000")
        (tmp_path / "go").touch()
    finally:
        lab.requester.start()
    expect(log).to_contain_text("après")
    expect(page.get_by_role("alert")).to_have_count(0)
    *numbers, last = "".join(log.locator(".stdout").all_text_contents()).split()
    assert (numbers, last) == ([str(n) for n in range(int(numbers[0]), 200_001)], "après")
    assert downloaded(page, "Download")[1] == job.stdout()
    until(lambda: all(node.connected for node in lab.client.nodes()))


def test_a_sweep_sorts_by_a_metric_and_charts_its_metrics_and_use(page, submit):
    lines = r'{"step": 1, "loss": 9}\n{"step": 2, "loss": {{loss}}}\n'
    script = f"printf '{lines}' >> $BIDWIRE_METRICS; sleep 600"
    job = submit(["sh", "-c", script], matrix={"loss": ["0.5", "NaN", "0.25"]})
    page.open(f"/jobs/{job.id}")
    expect(page.locator(".sorter")).to_have_count(3)
    page.locator("th.number").get_by_text("loss").click()
    expect(page.locator("tbody td:first-child")).to_have_text(["2", "0", "1"])
    follow(page, "Charts")
    expect(page.get_by_role("img", name="loss.")).to_have_accessible_name(
        "loss. loss=0.5: last 0.5, loss=NaN: last 9, loss=0.25: last 0.25"
    )
    expect(page.get_by_role("img", name="Memory")).to_be_visible()


def test_a_task_across_nodes_shows_each_rank_and_its_log(page, submit):
    job = ended(submit("echo rank $BIDWIRE_NODE_RANK", nodes=2))
    page.open(f"/jobs/{job.id}")
    page.locator("tr", has_text="rank 1").get_by_text("Logs").click()
    expect(page.locator(".log")).to_have_text("rank 1")
    page.get_by_label("Rank").select_option("Rank 0 on big")
    expect(page.locator(".log")).to_have_text("rank 0")


def test_files_download_as_attachments_and_stay_unfetched(lab, page, submit):
    script = (
        "mkdir out; cd out; echo '<script>alert(1)</script>' >a.html; ln -s a.html link; seq 3000000 >big"
    )
    job = ended(submit(f"{script}; chmod +x big", name="maker", outputs="out", workdir=str(lab.work)))
    page.open(f"/jobs/{job.id}/files")
    expect(page.locator("td code")).to_have_text(["out/a.html", "out/big"])
    assert downloaded(page, "Download out/a.html") == ("a.html", b"<script>alert(1)</script>\n")
    name, data = downloaded(page, "Download all")
    assert name == "maker-0.zip"
    assert zipfile.ZipFile(io.BytesIO(data)).read("out/big") == (lab.work / "out/big").read_bytes()
    modes = [entry.external_attr >> 16 & 0o777 for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()]
    assert modes == [0o644, 0o755]
    assert not job.status().tasks[0].attempts[0].fetched

    headers = lab.web.request(f"/api/jobs/{job.id}/files/download?path=out/a.html").headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["Content-Disposition"].startswith("attachment")
    assert "sandbox" in headers["Content-Security-Policy"]
    for path in "out/link", "../out/a.html", "out":
        lab.web.json(f"/jobs/{job.id}/files/download?path={path}", status=404)


def test_an_auction_appears_live_and_says_why_its_winner_won(lab, page, submit):
    page.open("/auctions")
    expect(page.get_by_role("heading", name="Auctions", exact=True)).to_be_visible()
    ended(submit("true", name="favoured", gpu=0.5, select="favour_zone=eu"))
    expect(page.locator(".verdict h2")).to_have_text("small won on rank")
    expect(page.locator(".bid .bidder a")).to_have_text(["small", "big"])
    expect(page.locator(".bid.won .change")).to_contain_text("→")
    labels = page.locator(".matrix tr", has_text="Labels")
    expect(labels).to_contain_text("favour_zone=eu")
    expect(labels.locator(".ahead")).to_have_count(1)
    page.locator(".matrix").get_by_role("button", name="big").click()
    expect(page.locator("th.said")).to_have_text("Reasons for big")

    follow(page, "Hold")
    job = ended(submit("true", name="picky", gpu=2))
    expect(page.locator(".entry").first).to_contain_text("picky")
    page.reload()
    expect(page.locator(".verdict h2")).to_have_text("small won on rank")

    page.open(f"/jobs/{job.id}")
    page.locator(".tabs").get_by_text("Auctions").click()
    expect(page.locator(".verdict h2")).to_have_text("big won unopposed")
    expect(page.locator(".causes")).to_contain_text("needs 2 GPUs but the node has 1")


def test_people_have_their_shares_holdings_hours_and_storage(lab, page, submit):
    job = submit("echo some output; sleep 600", name="half", gpu=2, cpu=3, count=2)
    until(lambda: job.stdout(0))
    page.open("/people")
    shares, hours, storage = (
        page.locator(".card", has_text=title) for title in ("Shares", "Hours", "Storage")
    )
    cells = shares.locator("tr", has_text="you").locator("td")
    expect(cells.nth(2)).to_have_text("67%")
    expect(cells.nth(3)).to_have_text("2")
    expect(cells.nth(5)).to_have_text("3")
    expect(hours).to_contain_text(lab.client.identity)
    expect(storage).to_contain_text(lab.client.identity)
    shares.locator("a[href*=queued]").click()
    expect(page.locator(".job-title bdi")).to_have_text(["half"])


def test_a_client_sees_nothing_private_of_anothers_job_until_it_is_shared(lab, page, submit):
    job = ended(submit("echo classified | tee kept", name="theirs", outputs="kept", workdir=str(lab.work)))
    for path in "/jobs", f"/jobs/{job.id}", f"/jobs/{job.id}/logs", f"/auctions?job={job.id}":
        page.open(path, lab.bo)
        expect(page.locator("main")).to_contain_text(re.compile("private|bidwire share"))
        expect(page.locator("main")).to_contain_text("theirs")
        assert "classified" not in page.content()
        assert page.get_by_role("button", name=re.compile("Rerun|Retry|Download")).count() == 0
    assert lab.bo.json("/jobs?q=classified")["jobs"] == []
    for part in "logs", "logs/download", "files", "files/download", "document", "why", "series":
        lab.bo.json(f"/jobs/{job.id}/{part}", status=403)
    for action in f"/jobs/{job.id}/cancel", f"/jobs/{job.id}/rerun", "/nodes/big/drain":
        lab.bo.json(action, {}, status=403)
    page.open("/nodes/big", lab.bo)
    expect(page.locator(".heading")).to_contain_text("Ready")
    assert page.get_by_role("button", name="Drain").count() == 0
    expect(page.get_by_text("every client")).to_be_visible()
    assert page.get_by_text("Cannot confine").count() == 0

    job.share()
    page.open(f"/jobs/{job.id}/logs", lab.bo)
    expect(page.locator(".log")).to_have_text("classified")
    job.share(undo=True)
    expect(page.get_by_text("This is private")).to_be_visible()


def test_no_page_is_wider_than_a_phone(page, submit):
    job = ended(submit("echo " + "x" * 300, name="n" * 200, gpu=0.5, count=2))
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    tabs = [f"/jobs/{job.id}{tab}" for tab in ("", "/logs", "/charts", "/files")]
    for path in "/", "/nodes/big", "/jobs", "/auctions", "/people", "/submit", *tabs:
        page.open(path)
        page.wait_for_selector("main:has(h1):not(:has(.loading))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_a_page_says_what_to_do_without_a_token_or_about_what_is_not_there(lab, page):
    page.open("/jobs/nothing")
    expect(page.locator(".empty")).to_contain_text("No job has the id or name 'nothing'")
    page.open("/elsewhere")
    expect(page.locator(".empty")).to_contain_text("There is no such page")
    page.goto(f"{lab.web.origin}/?token=stale")
    expect(page.locator(".empty")).to_contain_text("Open the whole address that bidwire web printed")


# Without a browser.


def test_the_api_needs_the_token_and_refuses_other_hosts_and_origins(lab):
    web, own = lab.web, {"Authorization": f"Bearer {lab.web.token}"}

    def status(path="/api/session", body=None, **headers):
        return web.request(path, body, {name.replace("_", "-"): its for name, its in headers.items()}).status

    assert status(**own) == status(**own, Origin=web.origin) == 200
    assert status(**own, Host="localhost:9000") == 200
    assert status() == status("/api/openapi.json") == status(f"/api/session?token={web.token}") == 401
    assert status(Authorization=f"Bearer {lab.bo.token}") == status("/api/jobs", {"job": {}}) == 401
    assert status(Authorization="Bearer é") == status("/api/session?signature=%C3%A9") == 401
    assert status(**own, Host="localhost.example") == status("/", Host="lab.example") == 403
    assert status(**own, Origin=lab.bo.origin) == status(**own, Origin="null") == 403
    assert status(**own, Sec_Fetch_Site="same-site") == 403
    headers = web.request("/", headers={}).headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"] and "Set-Cookie" not in headers

    link = web.json("/links", {"url": "/api/jobs?limit=1"})["url"]
    assert status(link) == 200
    assert status(link, {"job": {"command": "true"}}) == status(link.replace("limit=1", "limit=2")) == 401
    assert status(link.replace("/jobs", "/users")) == 401


def test_a_log_that_the_requester_gives_in_several_pages_opens_whole(lab, submit):
    job = ended(submit("seq 500000"))
    found = lab.web.json(f"/jobs/{job.id}/logs?last_bytes={2**22}")
    assert not found["more"]
    assert b"".join(base64.b64decode(chunk["data"]) for chunk in found["chunks"]) == job.stdout()


@pytest.mark.parametrize("lines", [3, 100_000], ids=["retried", "long"])
def test_a_log_opens_in_the_order_in_which_it_was_printed(lab, submit, tmp_path, lines):
    script = f"""test $BIDWIRE_ATTEMPT = 2 || {{ echo first attempt; exit 1; }}
        echo warning >&2; until test -e {tmp_path}/seen; do sleep 0.01; done; seq {lines}"""
    job = submit(script, retries=1)

    def opened():
        chunks = lab.web.json(f"/jobs/{job.id}/logs?attempt=2&last_bytes=1000")["chunks"]
        return b"".join(base64.b64decode(chunk["data"]) for chunk in chunks)

    until(opened, "the warning")
    (tmp_path / "seen").touch()
    ended(job)
    text = opened()
    assert text.startswith(b"warning\n") and text.endswith(b"\n%d\n" % lines)
    assert (b"\n1\n2\n3\n" in text) == (lines == 3) and b"attempt" not in text


def test_a_checkpoint_downloads_apart_from_the_outputs(lab, submit):
    job = ended(submit("mkdir -p state; echo 7 > state/step", checkpoint="state", workdir=str(lab.work)))
    assert lab.web.json(f"/jobs/{job.id}/files?checkpoint=true")["files"] == [
        {"path": "step", "size_bytes": 2}
    ]
    assert lab.web.request(f"/api/jobs/{job.id}/files/download?checkpoint=true&path=step").data == b"7\n"
    lab.web.json(f"/jobs/{job.id}/files", status=404)


@pytest.mark.slow
def test_a_download_that_breaks_off_fails_and_its_cause_is_said_plainly(lab, submit):
    script = "for name in a b; do head -c 40000000 /dev/urandom > $name; done"
    job = ended(submit(script, outputs=["a", "b"], workdir=str(lab.work)))
    web = Dashboard(lab.popen("web", "--port", 0, "--no-open"))
    link = web.json("/links", {"url": f"/api/jobs/{job.id}/files/download"})["url"]
    response = urllib3.request("GET", web.origin + link, preload_content=False, timeout=PATIENCE_S)
    response.read(1000)
    lab.cli("rm", "--force", job.id)
    with pytest.raises(urllib3.exceptions.ProtocolError):
        response.read()
    web.process.send_signal(signal.SIGINT)
    said = web.process.communicate(timeout=PATIENCE_S)[1]
    assert "a download broke off" in said and "Traceback" not in said


def test_answers_match_the_openapi_description(lab, submit):
    job = ended(submit("echo hello | tee said", gpu=0.5, outputs="said", workdir=str(lab.work)))
    auction = lab.web.json(f"/auctions?job={job.id}")["auctions"][0]
    described = lab.web.json("/openapi.json")
    for path, operations in described["paths"].items():
        if schema := operations.get("get", {}).get("responses", {}).get("200"):
            filled = path.format(job=job.id, node="big", auction=auction["id"])
            response = lab.web.request(filled + (f"?time={auction['time']}" if "{auction}" in path else ""))
            assert response.status == 200, (path, response.data)
            if content := schema["content"].get("application/json"):
                validator = jsonschema.Draft202012Validator(content["schema"] | described)
                validator.validate(response.json())


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/jobs?limit=0", None, 400, "limit"),
        ("/jobs?stat=failed", None, 400, "unknown field `stat`"),
        ("/auctions/1?time=9999-01-01T00:00:00Z", None, 404, "no longer has this auction"),
        ("/nodes/gone", None, 404, "no node has the name"),
        ("/nothing", None, 404, "openapi.json"),
        ("/jobs", b"{", 400, "cannot read the request"),
        ("/jobs", {"job": {"comand": "true"}}, 400, "did you mean 'command'"),
        ("/jobs", {"job": {"command": "true", "each_line": "-"}}, 400, "no standard input"),
        ("/jobs/x/retry", {"changes": {"tasks": 1}}, 400, "unknown key 'tasks'"),
        ("/jobs", {"job": {"command": "x" * 2**22}}, 413, "over the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_an_error_that_says_what_is_wrong(lab, path, body, status, words):
    assert words in lab.web.json(path, body, status)["error"]["message"]


def test_it_names_a_port_that_is_taken(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = lab.cli("web", "--no-open", "--port", taken.getsockname()[1], code=2).stderr
    assert "address already in use. Give another --port" in said


def test_it_opens_a_browser_without_showing_the_token_and_leaves_nothing(lab, tmp_path):
    (opener := tmp_path / "opener").write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    opener.chmod(0o755)
    web = Dashboard(lab.popen("web", "--port", 0, env={"BROWSER": str(opener)}))
    opened = until(lambda: (tmp_path / "opened").exists() and (tmp_path / "opened").read_text().strip())
    file = Path(opened.removeprefix("file://"))
    assert web.token not in opened and web.address in file.read_text()
    assert file.parent.stat().st_mode & 0o077 == 0
    with socket.create_connection(("127.0.0.1", web.origin.rpartition(":")[2])) as unfinished:
        head = f"Host: localhost\r\nAuthorization: Bearer {web.token}\r\nContent-Length: 9"
        unfinished.sendall(f"POST /api/jobs HTTP/1.1\r\n{head}\r\n\r\n".encode())
        web.json("/session")
        web.process.send_signal(signal.SIGINT)
        said = web.process.communicate(timeout=PATIENCE_S)[1]
    assert (web.process.returncode, len(said.splitlines())) == (130, 1)
    assert not file.parent.exists()


@pytest.mark.slow
def test_the_demo_shows_a_busy_lab_and_leaves_nothing(cluster):
    web = Dashboard(cluster.popen("demo", "--web", "--port", 0, "--no-open"))
    until(lambda: {job["owner"] for job in web.json("/cluster")["jobs"]} == {"ada", "bo", "chen"})
    until(lambda: web.json("/jobs?state=succeeded")["jobs"])
    web.process.send_signal(signal.SIGINT)
    assert web.process.wait(PATIENCE_S) == 130
    until(lambda: not cluster.processes() and not any(cluster.tmp.iterdir()))
