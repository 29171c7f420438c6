"""Serves the dashboard on loopback, and opens it in a browser."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import sys
import webbrowser
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn

from bidwire.client.dashboard_client import DashboardClient
from bidwire.client.forwarding import LOOPBACK
from bidwire.web.app import make_app
from bidwire.web.guard import Token
from bidwire.web.site import Site
from bidwire.web.stored_folders import StoredFolders
from bidwire_shared.errors import InputError

DEFAULT_PORT = 8642


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the command's to handle."""
        yield


@contextlib.asynccontextmanager
async def dashboard(client: DashboardClient, port: int | None, folder: Path) -> AsyncIterator[str]:
    """Gives its address, with the token. `folder` is private, and takes the files that a page asks for."""
    site = Site(client, Token(), StoredFolders(client.channel, folder))
    config = uvicorn.Config(
        make_app(site),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    with _listen(port) as listener:
        # Or each answer's body waits 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{LOOPBACK}:{listener.getsockname()[1]}/?token={site.token.text}"
        finally:
            # It cancels the requests that are still open, and would log each as a fault.
            logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
            server.should_exit = True
            await serving
            await asyncio.gather(*server.server_state.tasks, return_exceptions=True)


def _listen(port: int | None) -> socket.socket:
    """Without a port, the usual one if that is free, else any."""
    try:
        return socket.create_server((LOOPBACK, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(0)
        cause = os.strerror(error.errno or 0).lower()
        raise InputError(f"cannot serve on port {port}: {cause}. Give another --port, or none") from None


def open_in_browser(address: str, folder: Path) -> None:
    """Through a private file, since any user can read a browser's command line."""
    if sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        page = folder / "open.html"
        page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={address}">\n')
        webbrowser.open(page.as_uri())
