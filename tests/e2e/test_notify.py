"""`--notify`, to a server of the test's own on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import bidwire
from tests.cluster import until
from tests.e2e.scene import finish, look, start

SECRET = "T0-s3cr3t"


class Hooks(ThreadingHTTPServer):
    """`answers` has each path's next statuses, and the last one stays. `posts` has all that came."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.origin, self.answers, self.posts = f"http://127.0.0.1:{self.server_port}", {}, []

    def url(self, name, *answers):
        self.answers[f"/hooks/{SECRET}/{name}"] = list(answers)
        return f"{self.origin}/hooks/{SECRET}/{name}"

    def of(self, job):
        return [(status, body) for status, body, _ in self.posts if body["job"]["id"] == job]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answers = self.server.answers.get(self.path, [200])
        status = answers.pop(0) if len(answers) > 1 else answers[0]
        self.server.posts.append((status, body, self.headers))
        self.send_response(status)
        self.send_header("Location", f"{self.server.origin}/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hooks():
    with Hooks() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def live(module_cluster, hooks):
    return start(module_cluster, f'allow_notify = ["{hooks.origin}/hooks"]', a="")


def settled(cluster, job, state):
    def look_at():
        found = look(cluster, "status", job)["notification"]
        return found if found and found["state"] == state else None

    return until(look_at)


def test_an_end_is_posted_in_a_form_that_slack_and_ntfy_take(live, hooks):
    job = live.submit("--name", "<!channel>", "--count", 2, "--notify", hooks.url("ok", 200), "--", "false")
    settled(live, job, "sent")
    [(_, body, headers)] = [post for post in hooks.posts if post[1]["job"]["id"] == job]
    assert (body["job"]["state"], headers["Content-Type"]) == ("failed", "application/json")
    assert f"&lt;!channel&gt; ({job}) failed" in body["text"]
    assert f"<!channel> ({job}) failed" in body["message"]
    assert body["message"].endswith(": 2 failed")
    assert (headers["X-Template"], headers["X-Message"]) == ("yes", "{{.message}}")


@pytest.mark.parametrize("status", [404, 307])
def test_a_refusal_or_a_redirect_is_final_and_shown_without_the_secret(live, hooks, status):
    job = live.submit("--notify", hooks.url(status, status), "--", "true")
    assert settled(live, job, "failed")["error"] == f"{hooks.origin} answered {status}"
    assert len(hooks.of(job)) == 1
    assert SECRET not in live.requester.log + live.nodes["a"].log


def test_an_address_that_is_not_allowed_is_refused_at_submission(live, hooks):
    with bidwire.Client(live.login("client", "cy")) as client:
        with pytest.raises(bidwire.InputError, match="allow_notify") as refusal:
            client.submit(["true"], notify=f"{hooks.origin}/other/{SECRET}")
        assert SECRET not in str(refusal.value)
        assert not client.jobs(owner="cy")


def test_those_whom_a_job_is_shared_with_do_not_get_its_webhook(live, hooks):
    job = live.submit("--notify", hooks.url("shared", 200), "--", "true")
    look(live, "share", job)
    with bidwire.Client(live.login("client", "bo")) as other:
        assert SECRET not in repr((other.status(job), other.spec(job)))


def test_a_post_outlasts_failures_the_requesters_death_and_the_jobs_removal(live, hooks):
    url = hooks.url("down", 503)
    kept, removed = (live.submit("--notify", url, "--", "true") for _ in range(2))
    finish(live, removed)
    look(live, "rm", removed)
    until(lambda: len(hooks.of(kept)) > 1, "a second try")
    assert "answered 503" in settled(live, kept, "sending")["error"]
    live.requester.kill()
    hooks.url("down", 200)
    live.requester.start()
    settled(live, kept, "sent")
    until(lambda: hooks.of(removed)[-1][0] == 200)
    assert [status for status, _ in hooks.of(kept)].count(200) == 1
    assert len({body["id"] for _, body in hooks.of(kept)}) == 1
