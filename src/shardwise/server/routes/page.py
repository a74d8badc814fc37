"""The chat page."""

import zlib
from pathlib import Path

from fastapi import APIRouter, Request, Response

_FOLDER = Path(__file__).parent.parent / "page"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}
# By their paths, which need no key, since a browser sends none for them.
FILES = {f"/page/{each.relative_to(_FOLDER)}": each for each in _FOLDER.rglob("*") if each.suffix in _TYPES}
FILES["/"] = FILES.pop("/page/index.html")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types dompurify"
    ),
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old files with new
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a browser looks up the host of each link in a reply
}

router = APIRouter(include_in_schema=False)


def _file(http: Request) -> Response:
    file = FILES[http.scope["route"].path]
    headers = _HEADERS | {"ETag": f'"{zlib.crc32(content := file.read_bytes())}"'}
    if http.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[file.suffix])


for path in FILES:
    router.add_api_route(path, _file, methods=["GET", "HEAD"])
