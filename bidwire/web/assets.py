"""The page and its files, from memory. Their addresses name their content, so a browser may keep them."""

import hashlib
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class Assets:
    def __init__(self) -> None:
        paths = sorted(path for path in _STATIC.rglob("*") if path.suffix in _TYPES)
        contents = {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in paths}
        root = f"/static/{hashlib.sha256(repr(contents).encode()).hexdigest()[:12]}/"
        self._files = {root + name: content for name, content in contents.items()}
        # Otherwise a browser learns of each module only from the one that imports it.
        modules = "".join(
            f'<link rel="modulepreload" href="{it}">' for it in self._files if it.endswith(".js")
        )
        page = (_STATIC / "index.html").read_text(encoding="utf-8")
        self._page = page.replace("/static/", root).replace("</head>", f"{modules}</head>")

    async def page(self, _: Request, status: int = 200) -> Response:
        return HTMLResponse(self._page, status)

    async def file(self, request: Request) -> Response:
        if (content := self._files.get(path := request.scope["path"])) is None:
            raise HTTPException(404)
        headers = {"Cache-Control": "max-age=31536000, immutable"}
        return Response(content, headers=headers, media_type=_TYPES[Path(path).suffix])
