"""An OpenAI-compatible chat server that says what it is told to."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web


@asynccontextmanager
async def scripted_chat_server(script):
    """A list of replies, or a function from a request's body to one. A number is a status, and a
    `web.Response` is sent as it is."""
    seen = SimpleNamespace(bodies=[], keys=[], url=None)

    async def complete(request):
        seen.bodies.append(body := await request.json())
        seen.keys.append(request.headers.get("Authorization"))
        reply = script(body) if callable(script) else script[len(seen.bodies) - 1]
        if isinstance(reply, web.Response):
            return reply
        if isinstance(reply, int):
            return web.Response(status=reply)
        choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(str(body["messages"])) // 4, "completion_tokens": 3}
        return web.json_response({"choices": [choice], "usage": usage})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    seen.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield seen
    finally:
        await runner.cleanup()
