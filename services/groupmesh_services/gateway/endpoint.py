"""The routes of OpenAI's and Anthropic's APIs.

An episode's tokens are recorded by the agent loop that holds its lease, and its key names that
worker. So a gateway keeps nothing, any replica will do, and a restart loses nothing.
"""

import asyncio
import hmac
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, nullcontext, suppress
from functools import partial

import grpc
from aiohttp import web
from cachetools import LRUCache

from groupmesh import rpc
from groupmesh.server.access import Guard, peer_host
from groupmesh.server.http_routes import HTTP_STATUS, MAX_BODY_BYTES
from groupmesh.server.statuses import (
    REFUSALS,
    Context,
    Refusal,
    as_status,
    refusal_for,
    require,
)
from groupmesh.v1 import episodes_pb2 as pb
from groupmesh.v1.episodes_pb2_grpc import ChatServiceStub, EndpointServiceServicer
from groupmesh_services.gateway.latest_policy import LatestPolicy
from groupmesh_services.server import apis
from groupmesh_services.server.apis.exchange import Exchange
from groupmesh_services.server.apis.reading import bad, read_body

_EPISODE = "ep-"
_TRAIN = "Groupmesh-Train"
_CHANNELS = 4096
# A team's bodies above this size are read a few at a time.
_LARGE_BYTES = 2**18
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Endpoint(EndpointServiceServicer):
    def __init__(
        self, secret: str, base_url: str | None, guard: Guard, latest: LatestPolicy
    ) -> None:
        """Replicas must share the `secret`."""
        self._secret, self.base_url, self._guard, self._latest = secret, base_url, guard, latest
        self._workers: LRUCache[str, ChatServiceStub] = LRUCache(_CHANNELS)
        self._reading: defaultdict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, 4)
        )

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, _with_errors(self._post)) for path in apis.ROUTES),
            web.get("/v1/models", _with_errors(self._models)),
            web.route("*", "/{rest:.*}", _with_errors(_unknown)),
        ]

    async def RegisterWorker(
        self, request: pb.RegisterWorkerRequest, context: Context
    ) -> pb.RegisterWorkerResponse:
        async with as_status(context):
            require(0 < request.port < 65536, "port is required")
            if not self.base_url:
                raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, "the gateway has no --http")
            # Only the caller's own host, or a key could send us anywhere.
            worker = f"{peer_host(context)}:{request.port}"
            return pb.RegisterWorkerResponse(
                key_prefix=self._prefix(worker), base_url=self.base_url, worker=worker
            )

    def _prefix(self, worker: str) -> str:
        signature = hmac.digest(self._secret.encode(), worker.encode(), "sha256")[:12]
        return f"{_EPISODE}{worker.encode().hex()}-{signature.hex()}-"

    def _worker_of(self, key: str) -> ChatServiceStub:
        try:
            worker = bytes.fromhex(key.split("-")[1]).decode()
        except ValueError:
            worker = ""
        prefix = self._prefix(worker)
        if not key.isascii() or not hmac.compare_digest(key[: len(prefix)], prefix):
            raise Refusal(grpc.StatusCode.UNAUTHENTICATED, "the key is not from this mesh")
        if worker not in self._workers:
            self._workers[worker] = ChatServiceStub(rpc.connect(worker, token=""))
        return self._workers[worker]

    async def _post(self, request: web.Request) -> web.StreamResponse:
        headers, key = request.headers, _key_of(request)
        worker = self._worker_of(key) if key.startswith(_EPISODE) else None
        who = None if worker else await self._guard.identify(f"Bearer {key}")
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        is_small = request.content_length is not None and request.content_length < _LARGE_BYTES
        sender = who.team.name if who else key.split("-")[1]
        async with nullcontext() if is_small else self._reading[sender]:
            given = read_body(body := await request.read())
        streams = request.path in apis.SAMPLING and given.get("stream") is True
        if worker:
            parts = _from_worker(worker, _passed_on(request, key, body), streams)
        else:
            assert who
            trace = headers.get("traceparent", "")
            answer = await self._latest.answer(who, key, request.path, given, len(body), trace)
            parts = answer.read()
        async with aclosing(parts):
            first = await anext(parts)
            if not streams:
                return web.Response(text=first, content_type="application/json")
            return await _stream(request, first, parts)

    async def _models(self, request: web.Request) -> web.StreamResponse:
        if (key := _key_of(request)).startswith(_EPISODE):
            names = [(await self._worker_of(key).Chat(pb.ChatRequest(api_key=key))).model]
        else:
            names = await self._latest.runs(await self._guard.identify(f"Bearer {key}"), key)
        if _api_of(request) is apis.AnthropicMessages:
            more = {"type": "model", "lifecycle": "active", "created_at": "1970-01-01T00:00:00Z"}
            models = [{"id": name, "display_name": name, **more} for name in names]
            return web.json_response({"data": models, "has_more": False})
        listed = [
            {"id": name, "object": "model", "created": 0, "owned_by": "groupmesh"} for name in names
        ]
        return web.json_response({"object": "list", "data": listed})


def _key_of(request: web.Request) -> str:
    """A client may send both headers, of which one is for a proxy or another service."""
    bearer = request.headers.get("Authorization", "").partition(" ")[2]
    other = request.headers.get("X-Api-Key", "")
    return other if other.startswith(_EPISODE) or not bearer else bearer


def _api_of(request: web.Request) -> type[Exchange]:
    is_anthropics = "Anthropic-Version" in request.headers or "/messages" in request.path
    other = apis.AnthropicMessages if is_anthropics else apis.ChatCompletions
    return apis.ROUTES.get(request.path, other)


def _passed_on(request: web.Request, key: str, body: bytes) -> pb.ChatRequest:
    headers = request.headers
    if (train := headers.get(_TRAIN, "true").strip().lower()) not in ("true", "false"):
        raise bad(_TRAIN, "must be true or false")
    return pb.ChatRequest(
        api_key=key,
        body=body,
        idempotency_key=headers.get("Idempotency-Key", "").encode(errors="replace").decode(),
        is_retry=headers.get("X-Stainless-Retry-Count", "0") != "0",
        path=request.path,
        untrained=train == "false",
    )


async def _from_worker(
    worker: ChatServiceStub, request: pb.ChatRequest, streams: bool
) -> AsyncGenerator[str, None]:
    if not streams:
        yield (await worker.Chat(request)).completion_json
        return
    call = worker.StreamChat(pb.StreamChatRequest(request=request))
    try:
        async for response in call:
            yield response.events
    finally:
        call.cancel()


async def _stream(request: web.Request, first: str, rest: AsyncIterator[str]) -> web.StreamResponse:
    # The last header keeps nginx from gathering the events.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **headers})
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(first.encode())
        try:
            async for events in rest:
                await response.write(events.encode())
        except REFUSALS as error:
            refusal = refusal_for(error)
            status = HTTP_STATUS.get(refusal.code, 500)
            await response.write(_api_of(request).error_event(refusal, status).encode())
    return response


async def _unknown(request: web.Request) -> web.StreamResponse:
    raise Refusal(
        grpc.StatusCode.UNIMPLEMENTED,
        f"there is no {request.method:.10} {request.path:.100}. There are GET /v1/models, and POST "
        f"{', '.join(apis.ROUTES)}. OpenAI's base URL ends in /v1, and Anthropic's does not",
    )


def _with_errors(handler: Handler) -> Handler:
    """Gives each error the shape of the API that the client speaks."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except REFUSALS as error:
            status = HTTP_STATUS.get((refusal := refusal_for(error)).code, 500)
        except web.HTTPRequestEntityTooLarge:
            status, refusal = 413, bad("body", f"is above {MAX_BODY_BYTES >> 20} MiB")
        return web.json_response(_api_of(request).error(refusal, status), status=status)

    return handle
