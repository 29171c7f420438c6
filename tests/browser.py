"""Headless Chromium, and `bidwire web` as a process."""

import contextlib
import json
import shutil

import urllib3

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def open_browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Playwright's own flags already keep it from calling home.
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        with contextlib.closing(browser):
            yield browser


class Dashboard:
    """`process` is a `bidwire web` with its stdout in a text pipe."""

    def __init__(self, process):
        self.process = process
        self.address = process.stdout.readline().strip()
        assert self.address, f"`bidwire web` exited with {process.wait()}"
        self.origin, self.token = self.address.split("/?token=")

    def request(self, path, body=None, headers=None):
        """A POST if there is a body. It carries the token, unless `headers` are given."""
        return urllib3.request(
            "GET" if body is None else "POST",
            self.origin + path,
            body=body if isinstance(body, bytes | None) else json.dumps(body),
            headers={"Authorization": f"Bearer {self.token}"} if headers is None else headers,
            retries=False,
            timeout=60,
        )

    def json(self, path, body=None, status=200):
        response = self.request(f"/api{path}", body)
        assert response.status == status, response.data
        return response.json()
