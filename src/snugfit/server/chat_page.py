"""The chat page's files, and the route that renders an answer's Markdown for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from pydantic import BaseModel, Field

from snugfit.server.errors import json_response
from snugfit.server.markdown import MAX_CHARACTERS, render_blocks

router = APIRouter()

_FILES = {f"/{file.name}": file for file in files("snugfit.server").joinpath("page").iterdir()}
_FILES["/"] = _FILES.pop("/index.html")
PAGE_PATHS = tuple(_FILES)  # these need no API key

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src data:; object-src 'none'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_executor = ThreadPoolExecutor(1, "snugfit-markdown")  # not the prompts' thread, so that none waits for a page


class MarkdownBody(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)


@router.post("/markdown", include_in_schema=False)
async def markdown(body: MarkdownBody) -> Response:
    blocks = await asyncio.get_running_loop().run_in_executor(_executor, render_blocks, body.text)
    return json_response({"blocks": blocks})


def add_page(app: FastAPI) -> None:
    app.include_router(router)
    for path, file in _FILES.items():
        media_type = _MEDIA_TYPES.get(PurePath(file.name).suffix)
        response: Any = Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
        app.router.add_route(path, response, ["GET"])
