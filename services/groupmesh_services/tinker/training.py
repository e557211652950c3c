"""Tinker's models are the shared trainer's adapters, and its `seq_id` is their `sequence`."""

import math
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from groupmesh.server.statuses import REFUSALS, Refusal, require
from groupmesh.server.threads import in_thread
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1.tinker_pb2 import TinkerBatch, TinkerOutput
from groupmesh_services.tinker import bodies
from groupmesh_services.tinker.batches import to_output, to_request
from groupmesh_services.tinker.client import Client, path_of
from groupmesh_services.tinker.sampling import session_of

Json = dict[str, Any]
_PARTS = {"train_attn": "attention", "train_mlp": "mlp", "train_unembed": "output"}


def model_id_of(body: bodies.NewModel) -> str:
    """No id is the start of another, since adapters are kept and dropped by how theirs begin."""
    return f"{body.session_id}-{body.model_seq_id:06}"


def parts_of(lora: pb.LoraSettings, base: pb.GetBaseModelResponse) -> dict[str, bool]:
    parts = {base.layers.get(target) for target in lora.targets} or {"attention", "mlp"}
    return {key: part in parts for key, part in _PARTS.items()}


def check_model(name: str | None, base: pb.GetBaseModelResponse) -> None:
    require(name in (None, base.model), f"base_model: this mesh trains {base.model}, not {name}")


async def create(client: Client, base: pb.GetBaseModelResponse, body: bodies.NewModel) -> Json:
    check_model(body.base_model, base)
    request = pb.CreateAdapterRequest(name=client.adapter(model_id_of(body)))
    if isinstance(body, bodies.LoadWeights):
        request.state, request.with_optimizer = (await client.state(body.path)).name, body.optimizer
    elif isinstance(body, bodies.CreateModel):
        given = body.lora_config
        wanted = {part for key, part in _PARTS.items() if getattr(given, key)}
        targets = sorted(name for name, part in base.layers.items() if part in wanted)
        require(targets, "lora_config: the model has none of those layers")
        seed = secrets.randbits(62) if given.seed is None else given.seed
        request.lora.CopyFrom(pb.LoraSettings(rank=given.rank, targets=targets, seed=seed))
    await client.call("CreateAdapter", request)
    return {"model_id": model_id_of(body)}


async def in_turn(
    client: Client, turn: bodies.InTurn, work: Callable[[], Awaitable[Any]], has_gradient: bool
) -> Any:
    """A request that is refused here still uses its number up, or all later ones would wait.
    If it should have added to a gradient, or applied one, the trainer discards that."""
    try:
        return await work()
    except REFUSALS:
        verb = "ForwardBackward" if has_gradient else "Forward"
        with suppress(*REFUSALS):
            await client.verb(verb, turn.model_id, turn.seq_id, getattr(pb, f"{verb}Request")())
        raise


async def forward_backward(client: Client, batch: TinkerBatch) -> TinkerOutput:
    request = pb.ForwardRequest() if batch.forward_only else pb.ForwardBackwardRequest()
    await in_thread(to_request, batch, request)
    verb = "Forward" if batch.forward_only else "ForwardBackward"
    response = await client.verb(verb, batch.model_id, batch.seq_id, request)
    return await in_thread(to_output, response.logprobs, response.metrics)


async def optim_step(client: Client, given: Json) -> Json:
    adam = (body := bodies.OptimStep.of(given)).adam_params
    settings = pb.AdamSettings(**adam.model_dump(exclude={"learning_rate", "grad_clip_norm"}))
    settings.max_grad_norm = adam.grad_clip_norm
    request = pb.OptimStepRequest(learning_rate=adam.learning_rate, adam=settings)
    norm = (await client.verb("OptimStep", body.model_id, body.seq_id, request)).grad_norm
    if not math.isfinite(norm):
        reason = "the gradient is not finite, so the weights have stayed as they were"
        raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, reason)
    return {"metrics": {"grad_norm:mean": norm}}


async def save(client: Client, given: Json, with_optimizer: bool) -> Json:
    body = bodies.Save.of(given)
    request = pb.SaveStateRequest(
        label=body.path or "",
        with_optimizer=with_optimizer,
        overwrite=body.overwrite or not with_optimizer,
        ttl_seconds=body.ttl_seconds or 0,
        metadata=body.user_metadata,
    )
    state = (await client.verb("SaveState", body.model_id, body.seq_id, request)).state
    return {"path": path_of(state)} if body.path else {"sampling_session_id": session_of(state)}
