"""Turns typed functions into routes. The same types check a request and describe it in OpenAPI."""

import inspect
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from bidwire_shared.errors import BidwireError, InputError, bare_errors
from bidwire_shared.protocol.views import View

MAX_BODY_BYTES = 4 * 2**20
_STATUS = {"not_found": 404, "forbidden": 403, "too_large": 413}

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


class Problem(View):
    code: str
    message: str


class Failure(View):
    """As the command line prints one with --json."""

    error: Problem


class Download(NamedTuple):
    """Someone's bytes, which a browser must save and never show."""

    name: str
    blocks: AsyncIterator[bytes]
    size: int | None = None


class Endpoint:
    """A handler takes the `Site`, and then the path's names. The rest is a GET's query, or a POST's body."""

    def __init__(self, method: str, path: str, handler: Callable[..., Awaitable[Any]]) -> None:
        self.method, self.path, self.handler = method, f"/api{path}", handler
        signature = inspect.signature(handler)
        self.answer = signature.return_annotation
        self.in_path = re.findall(r"{(\w+)", path)
        fields = [
            (name, each.annotation) if each.default is each.empty else (name, each.annotation, each.default)
            for name, each in list(signature.parameters.items())[1:]
            if name not in self.in_path
        ]
        title = handler.__name__.title().replace("_", "") + "Request"
        self.given = msgspec.defstruct(title, fields, kw_only=True, forbid_unknown_fields=True)

    async def serve(self, site: object, request: Request) -> Response:
        try:
            with bare_errors():
                given = msgspec.structs.asdict(await self._read(request))
                answer = await self.handler(site, **request.path_params, **given)
        except BidwireError as error:
            status = _STATUS.get(error.code, 400 if isinstance(error, InputError) else 503)
            return failure(status, error.code, error.message)
        except OSError as error:
            return failure(503, "system", str(error))
        return _attachment(answer) if isinstance(answer, Download) else _json(200, answer)

    async def _read(self, request: Request) -> msgspec.Struct:
        try:
            if self.method == "GET":
                # The others are the guard's.
                names = request.query_params.keys() - {"expires", "signature"}
                query = {name: request.query_params[name] for name in names}
                return msgspec.convert(query, self.given, strict=False)
            body = bytearray()
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise InputError(
                        f"the request is over the limit of {MAX_BODY_BYTES:,} bytes", "too_large"
                    )
            return msgspec.json.decode(body or b"{}", type=self.given)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise InputError(f"cannot read the request: {error}. See /api/openapi.json") from None


class Routes(list[Endpoint]):
    def get(self, path: str) -> Callable[[Handler], Handler]:
        return self._adding("GET", path)

    def post(self, path: str) -> Callable[[Handler], Handler]:
        return self._adding("POST", path)

    def _adding(self, method: str, path: str) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.append(Endpoint(method, path, handler))
            return handler

        return add


def failure(status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> Response:
    problem = Problem(code, message.encode(errors="backslashreplace").decode())
    return _json(status, Failure(problem), headers)


def _json(status: int, answer: object, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(answer), status, headers, "application/json")


class _Attachment(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """After a failure the answer stays unfinished, so the browser does not take it for the whole."""
        try:
            with bare_errors():
                await super().stream_response(send)
        except (BidwireError, OSError) as error:
            logging.getLogger(__name__).error("bidwire: a download broke off: %s", error)


def _attachment(download: Download) -> Response:
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(download.name, '', errors='replace')}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }
    if download.size is not None:
        headers["Content-Length"] = str(download.size)
    return _Attachment(download.blocks, headers=headers, media_type="application/octet-stream")
