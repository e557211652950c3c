"""The routes under /api/v1. The SDK retries 408, 409, 429 and 5xx, so lasting errors are others."""

import re
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from functools import partial
from typing import Any

import grpc
from aiohttp import web
from google.protobuf.message import DecodeError, Message
from pydantic import ValidationError

from groupmesh.errors import UserError
from groupmesh.server.access import Guard
from groupmesh.server.http_routes import HTTP_STATUS
from groupmesh.server.statuses import REFUSALS, Refusal, refusal_for, require
from groupmesh.server.threads import in_thread
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1.adapters_pb2_grpc import AdapterServiceStub
from groupmesh.v1.teams_pb2 import ROLE_MEMBER, ROLE_WORKER
from groupmesh.v1.tinker_pb2 import TinkerBatch
from groupmesh_services.tinker import bodies, training
from groupmesh_services.tinker.client import Client, checkpoint_id, path_of
from groupmesh_services.tinker.futures import Futures
from groupmesh_services.tinker.sampling import BASE, Sampler, session_of

Json = dict[str, Any]
Handler = Callable[[Client, web.Request], Awaitable[Json | web.Response]]
_HOLD_SECONDS, _JSON_BYTES = 30, 2**21
# A request that waits holds memory, so they come in their order, and the first is never locked out.
_CLIENT_CONFIG = {"parallel_fwdbwd_chunks": False}


class Routes:
    def __init__(
        self,
        guard: Guard,
        trainer: AdapterServiceStub,
        base: pb.GetBaseModelResponse,
        sampler: Sampler,
    ) -> None:
        self._guard, self._trainer, self._base, self._sampler = guard, trainer, base, sampler
        self.futures = Futures()

    def all(self) -> list[web.RouteDef]:
        base, checkpoints = self._base, "training_runs/{run}/checkpoints"
        model = {"model_name": base.model, "max_context_length": self._sampler.context}
        capabilities = {"supported_models": [model | {"trainable": True, "sampleable": True}]}
        handlers: dict[str, Handler] = {
            "GET healthz": _always({"status": "ok"}),
            "* client/config": _always(_CLIENT_CONFIG),
            "* client/dynamic_config": _always({}),
            "POST telemetry": _always({"status": "accepted"}),
            "* get_server_capabilities": _always(capabilities),
            "POST create_session": self._create_session,
            "POST session_heartbeat": self._heartbeat,
            "POST sessions/{session}/finish": self._finish,
            "POST create_model": partial(self._create, bodies.CreateModel),
            "POST load_weights": partial(self._create, bodies.LoadWeights),
            "POST get_info": self._info,
            "POST forward_backward": self._forward_backward,
            "POST optim_step": partial(self._to_model, training.optim_step, True),
            "POST save_weights": partial(
                self._to_model, partial(training.save, with_optimizer=True), False
            ),
            "POST save_weights_for_sampler": partial(
                self._to_model, partial(training.save, with_optimizer=False), False
            ),
            "POST save_weights_external": partial(self._to_model, _refuse_external, False),
            "POST weights_info": self._weights_info,
            "POST create_sampling_session": self._create_sampler,
            "GET samplers/{sampler}": self._describe_sampler,
            "POST asample": self._sample,
            "POST retrieve_future": self._retrieve,
            "GET training_runs/{run}": self._describe_run,
            f"GET {checkpoints}": self._list_checkpoints,
            f"DELETE {checkpoints}/{{checkpoint:.+}}": self._delete_checkpoint,
            "* {rest:.*}": _unsupported,
        }
        return [
            web.route(key.split()[0], f"/api/v1/{key.split()[1]}", self._guarded(handler))
            for key, handler in handlers.items()
        ]

    def _guarded(self, handler: Handler) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            try:
                token = request.headers.get("X-API-Key", "").removeprefix("tml-")
                who = await self._guard.identify(f"Bearer {token}")
                if who.role not in (ROLE_MEMBER, ROLE_WORKER):
                    raise Refusal(
                        grpc.StatusCode.PERMISSION_DENIED, "the key is tml- and a member's token"
                    )
                client = Client(
                    self._trainer, who.team.name, token, request.headers.get("traceparent", "")
                )
                result = await handler(client, request)
                return web.json_response(result) if isinstance(result, dict) else result
            except REFUSALS as error:
                refusal = refusal_for(error)
                return web.json_response(
                    {"detail": str(refusal)}, status=HTTP_STATUS.get(refusal.code, 400)
                )

        return handle

    async def _create_session(self, client: Client, request: web.Request) -> Json:
        return {"session_id": f"tinker-{secrets.token_hex(8)}"}

    async def _heartbeat(self, client: Client, request: web.Request) -> Json:
        await _keep(client, f"{(await _json(request)).get('session_id')!s:.80}-")
        return {}

    async def _finish(self, client: Client, request: web.Request) -> Json:
        await _keep(client, f"{request.match_info['session']}-", drop=True)
        return {}

    async def _create(
        self, kind: type[bodies.NewModel], client: Client, request: web.Request
    ) -> Json:
        body = kind.of(await _json(request))
        work = partial(training.create, client, self._base, body)
        return self._promise(client, f"{training.model_id_of(body)}:0", 0, work)

    async def _info(self, client: Client, request: web.Request) -> Json:
        model_id = bodies.plain_id(f"{(await _json(request)).get('model_id')!s:.80}")
        for adapter in await _keep(client, model_id):
            if adapter.name == client.adapter(model_id):
                name = {"model_name": self._base.model}
                about = {
                    "model_id": model_id,
                    "model_data": name | {"tokenizer_id": self._base.model},
                }
                return name | about | {"is_lora": True, "lora_rank": adapter.lora.rank}
        raise await client.loss_of(model_id, "the trainer does not have it")

    async def _forward_backward(self, client: Client, request: web.Request) -> Json:
        is_plain = request.content_type == "application/x-protobuf"
        require(is_plain, "forward_backward takes protobuf, as tinker 0.43 sends it")
        content = await request.read()
        try:
            batch = await in_thread(TinkerBatch.FromString, content)
        except DecodeError:
            raise UserError("the body is not a batch") from None
        batch.model_id = bodies.plain_id(batch.model_id)
        work = partial(training.forward_backward, client, batch)
        turn = {"model_id": batch.model_id, "seq_id": batch.seq_id}
        return self._in_turn(client, turn, 3 * len(content), work, not batch.forward_only)

    async def _to_model(
        self,
        work: Callable[[Client, Json], Awaitable[Json]],
        has_gradient: bool,
        client: Client,
        request: web.Request,
    ) -> Json:
        given = await _json(request)
        return self._in_turn(
            client, given, request.content_length or 0, partial(work, client, given), has_gradient
        )

    def _in_turn(
        self,
        client: Client,
        given: Json,
        size: int,
        work: Callable[[], Awaitable[Any]],
        has_gradient: bool,
    ) -> Json:
        try:
            turn = bodies.InTurn.model_validate(given)
        except ValidationError:
            raise UserError("model_id and seq_id are required") from None
        whole = partial(training.in_turn, client, turn, work, has_gradient)
        return self._promise(client, f"{turn.model_id}:{turn.seq_id}", size, whole)

    def _promise(
        self, client: Client, name: str, size: int, work: Callable[[], Coroutine[Any, Any, Any]]
    ) -> Json:
        self.futures.start(client.team, name, size, work)
        return {"request_id": name}

    async def _retrieve(self, client: Client, request: web.Request) -> Json | web.Response:
        name = f"{(await _json(request)).get('request_id')!s:.200}"
        if not (task := await self.futures.wait(client.team, name, _HOLD_SECONDS)):
            if not re.fullmatch("[a-z0-9-]+:[0-9]+", name):  # The SDK samples again.
                return web.json_response({"detail": "the sample is lost"}, status=410)
            cause = "this service has restarted, and cannot tell if the request was applied"
            await _keep(client, model_id := name.partition(":")[0], drop=True)
            return {"error": str(await client.loss_of(model_id, cause)), "category": "server"}
        if not task.done():
            return web.json_response({"type": "try_again", "queue_state": "active"}, status=408)
        try:
            result = task.result()
        except REFUSALS as error:
            return {"error": str(refusal_for(error)), "category": "user"}
        if isinstance(result, Message):
            return web.Response(
                body=result.SerializeToString(), content_type="application/x-protobuf"
            )
        return dict(result)

    async def _weights_info(self, client: Client, request: web.Request) -> Json:
        lora = (await client.state(str((await _json(request)).get("tinker_path")))).lora
        about = {"base_model": self._base.model, "is_lora": True, "lora_rank": lora.rank}
        return about | training.parts_of(lora, self._base)

    async def _create_sampler(self, client: Client, request: web.Request) -> Json:
        training.check_model(
            (body := bodies.CreateSampler.of(await _json(request))).base_model, self._base
        )
        state = await client.state(body.model_path) if body.model_path else None
        return {"sampling_session_id": session_of(state) if state else BASE}

    async def _describe_sampler(self, client: Client, request: web.Request) -> Json:
        await self._sampler.policy(client, session := request.match_info["sampler"])
        return {"sampler_id": session, "base_model": self._base.model}

    async def _sample(self, client: Client, request: web.Request) -> Json:
        body = await in_thread(bodies.Sample.of, await _json(request))
        length, context = (
            sum(len(chunk.tokens) for chunk in body.prompt.chunks),
            self._sampler.context,
        )
        require(length < context, f"the prompt has {length} tokens, and the context is {context}")
        # Clients that sample from the same weights count their requests alike.
        name = f"sample/{secrets.token_hex(12)}"
        tokens = body.num_samples * min(
            length + (body.sampling_params.max_tokens or context), context
        )
        require(tokens <= 2**23, "num_samples is too high for sequences of this length")
        promise = self._promise(
            client, name, 16 * tokens, partial(self._sampler.sample, client, body)
        )
        return promise | {"sample_sequence_ids": [f"{name}/{n}" for n in range(body.num_samples)]}

    async def _describe_run(self, client: Client, request: web.Request) -> Json:
        if not (states := await client.states(run := _run_of(request))):
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"{run} has no saved state")
        lasts = {
            f"last_{'sampler_' * (not s.has_optimizer)}checkpoint": _checkpoint(s) for s in states
        }
        about = {"training_run_id": run, "base_model": self._base.model, "model_owner": client.team}
        shape = {"is_lora": True, "lora_rank": states[-1].lora.rank}
        return about | shape | lasts | {"last_request_time": _time(states[-1].created)}

    async def _list_checkpoints(self, client: Client, request: web.Request) -> Json:
        return {"checkpoints": list(map(_checkpoint, await client.states(_run_of(request))))}

    async def _delete_checkpoint(self, client: Client, request: web.Request) -> Json:
        state = await client.state(
            f"tinker://{_run_of(request)}/{request.match_info['checkpoint']}"
        )
        await client.call("DeleteState", pb.DeleteStateRequest(name=state.name))
        return {}


def _always(answer: Json) -> Handler:
    async def handle(client: Client, request: web.Request) -> Json:
        return answer

    return handle


async def _unsupported(client: Client, request: web.Request) -> Json:
    raise Refusal(
        grpc.StatusCode.UNIMPLEMENTED, f"{request.method:.10} {request.path:.200} is not supported"
    )


async def _refuse_external(client: Client, given: Json) -> Json:
    raise UserError("save_weights_external is not supported. Use `groupmesh runs download`")


async def _json(request: web.Request) -> Json:
    require(len(content := await request.read()) <= _JSON_BYTES, "the body is above 2 MiB")
    return bodies.as_object(content)


async def _keep(client: Client, start: str, drop: bool = False) -> list[pb.Adapter]:
    request = pb.KeepAdaptersRequest(prefix=client.adapter(start), drop=drop)
    return list((await client.trainer.KeepAdapters(request, metadata=client.metadata)).adapters)


def _run_of(request: web.Request) -> str:
    return str(bodies.plain_id(request.match_info["run"]))


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _checkpoint(state: pb.SavedState) -> Json:
    return {
        "checkpoint_id": checkpoint_id(state),
        "checkpoint_type": "training" if state.has_optimizer else "sampler",
        "time": _time(state.created),
        "tinker_path": path_of(state),
        "user_metadata": dict(state.metadata) or None,
        "expires_at": _time(state.expires) if state.expires else None,
    }
