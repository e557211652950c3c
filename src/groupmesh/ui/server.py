"""Serves the page on loopback. Its address holds a secret, against other users and other sites."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from aiohttp import web

from groupmesh.errors import GroupmeshError, UserError
from groupmesh.ui.sources import Source
from groupmesh.ui.views import group_view, run_view

_PAGE = Path(__file__).with_name("page")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def application(source: Source, secret: str) -> web.Application:
    thread = ThreadPoolExecutor(1)  # A remote source writes its copies as it goes.

    def as_json(view: Callable[[Any], Any]) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            try:
                return web.json_response(
                    await asyncio.get_running_loop().run_in_executor(thread, view, request.query)
                )
            except (GroupmeshError, KeyError, ValueError) as error:
                return web.json_response({"error": str(error)}, status=400)

        return handle

    def group(query: Any) -> Any:
        name, step, slot = query["run"], int(query["step"]), query.get("slot")
        return group_view(source, name, step, int(slot) if slot else None)

    async def index(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_PAGE / "index.html")

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    app = web.Application()
    app.on_response_prepare.append(add_headers)
    app.add_routes(
        [
            web.get(f"/{secret}/", index),
            web.get(f"/{secret}/runs", as_json(lambda _: source.runs())),
            web.get(
                f"/{secret}/run", as_json(lambda query: run_view(source.directory(query["run"])))
            ),
            web.get(f"/{secret}/live", as_json(lambda query: source.live(query["run"]))),
            web.get(f"/{secret}/group", as_json(group)),
            web.static(f"/{secret}/page", _PAGE),
        ]
    )
    return app


def serve_page(source: Source, port: int) -> None:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(f"--port: {error.strerror}") from None
    secret = secrets.token_urlsafe(16)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}/", flush=True)
    web.run_app(application(source, secret), sock=listener, print=None, access_log=None)
