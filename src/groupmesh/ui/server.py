"""Serves the page on loopback. Its address holds a secret, against other users and other sites."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import Any

from aiohttp import web

from groupmesh.errors import GroupmeshError, UserError, describe
from groupmesh.runs.episodes import Filter
from groupmesh.ui.groups import evaluation_group, training_group
from groupmesh.ui.overview import EVERY_STEP, Overviews
from groupmesh.ui.searching import changes_between, follow, search
from groupmesh.ui.sources import Source

_PAGE = Path(__file__).with_name("page")
_HEADERS = {
    # plotly.js writes its own style sheet. It is given numbers alone, and no text of a run's.
    "Content-Security-Policy": "default-src 'self'; img-src data:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
Query = Mapping[str, str]
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def views(source: Source) -> dict[str, Callable[[Query], Any]]:
    """Returns what answers each of the page's requests."""
    overviews = Overviews(source)

    def run(query: Query) -> Any:
        first, last = int(query.get("from", 0)), int(query.get("to", EVERY_STEP[-1]))
        return overviews.run(query["run"], range(first, last + 1), query.get("all", ""))

    def group(query: Query) -> Any:
        name, key = query["run"], query.get("group", "")
        if "evaluation" in query:
            return evaluation_group(source, name, query["evaluation"], key, query.get("source", ""))
        return training_group(source, name, int(query["step"]), key)

    def found(query: Query) -> Any:
        low, high = (float(query[key]) if key in query else None for key in ("min", "max"))
        ended = query.get("ended")
        wanted = Filter(
            min_reward=low,
            max_reward=high,
            stop_reason=None if ended == "failed" else ended,
            data_source=query.get("source"),
            text=query.get("text", ""),
            only_failed=ended == "failed",
        )
        file, _, row = query.get("start", "").partition(",")
        start = (int(file), int(row)) if file else None
        return search(source, query["run"], wanted, "held_out" in query, start)

    return {
        "runs": lambda _: overviews.runs(),
        "run": run,
        "live": lambda query: source.live(query["run"]),
        "group": group,
        "search": found,
        "prompt": lambda query: follow(source, query["run"], query["prompt"], "held_out" in query),
        "changes": lambda query: changes_between(
            source, (query["before_run"], query["before"]), (query["after_run"], query["after"])
        ),
    }


def application(source: Source, secret: str) -> web.Application:
    thread = ThreadPoolExecutor(1)  # Views keep what they read, and a remote source its copies.

    def as_json(view: Callable[[Query], Any]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            try:
                return web.json_response(
                    await asyncio.get_running_loop().run_in_executor(thread, view, request.query)
                )
            except (GroupmeshError, OSError, KeyError, TypeError, ValueError) as error:
                return web.json_response({"error": describe(error)}, status=400)

        return handle

    def as_file(path: Path) -> Handler:
        async def handle(_: web.Request) -> web.FileResponse:
            return web.FileResponse(path)

        return handle

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    plotly = Path(str(files("plotly")), "package_data", "plotly.min.js")
    app = web.Application()
    app.on_response_prepare.append(add_headers)
    app.add_routes(
        [
            web.get(f"/{secret}/", as_file(_PAGE / "index.html")),
            web.get(f"/{secret}/plotly.js", as_file(plotly)),
            *(web.get(f"/{secret}/{name}", as_json(view)) for name, view in views(source).items()),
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
