"""The ASGI application: the API, the static files, and the one page that shows every view."""

from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from bidwire.web.api import auctions, cluster, files, jobs, logs, people, session
from bidwire.web.assets import Assets
from bidwire.web.guard import Guard
from bidwire.web.openapi import describe
from bidwire.web.routing import failure
from bidwire.web.site import Site

ENDPOINTS = [each for part in (session, cluster, jobs, logs, files, auctions, people) for each in part.routes]
_PAGES = ("/", "/nodes/{node:path}", "/jobs", "/jobs/{rest:path}", "/auctions", "/people", "/submit")


def make_app(site: Site) -> ASGIApp:
    assets = Assets()
    routes = [
        *(Route(each.path, partial(each.serve, site), methods=[each.method]) for each in ENDPOINTS),
        Route("/api/openapi.json", lambda _: JSONResponse(describe(ENDPOINTS))),
        Route("/static/{name:path}", assets.file),
        *(Route(path, assets.page) for path in _PAGES),
    ]
    app = Starlette(
        routes=routes, exception_handlers={HTTPException: partial(_no_route, assets), Exception: _fault}
    )
    return Guard(app, site.token)


async def _no_route(assets: Assets, request: Request, error: Exception) -> Response:
    status = error.status_code if isinstance(error, HTTPException) else 404
    if request.method == "GET" and not request.scope["path"].startswith(("/api", "/static")):
        return await assets.page(request, status)
    return failure(status, "not_found", "there is no such route: /api/openapi.json lists them")


async def _fault(*_: object) -> Response:
    return failure(500, "internal", "the dashboard failed to answer: its terminal has the cause")
