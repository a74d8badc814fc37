"""The chat page."""

from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

_POLICY = "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> Response:
    text = resources.files("shardwise.server").joinpath("page.html").read_bytes()
    return HTMLResponse(text, headers={"Content-Security-Policy": _POLICY})
