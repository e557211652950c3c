"""Samples through the gateway. A session's id names its weights, so it outlasts any restart."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from cachetools import LRUCache

from groupmesh import rpc
from groupmesh.models.chat import ChatFormat
from groupmesh.protocol.seeds import derive_seed
from groupmesh.server.statuses import require
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1 import tinker_pb2 as tinker
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.types_pb2 import FINISH_REASON_STOP, PolicyVersion, Sampling
from groupmesh_services.server.multiplex import Call, ManyStub
from groupmesh_services.server.resuming import watched
from groupmesh_services.tinker import bodies
from groupmesh_services.tinker.client import Client

BASE = "base"
# While a sample is watched for stop strings, so many tokens come at once.
_CHUNK_TOKENS = 4


def session_of(state: pb.SavedState) -> str:
    return ".".join(state.name.split("/")[3:])


class Sampler:
    def __init__(self, gateway: str, model: str, chat: ChatFormat, context: int) -> None:
        self._channel, self._model, self._chat, self.context = (
            rpc.connect(gateway, ""),
            model,
            chat,
            context,
        )
        self._stubs: LRUCache[str, ManyStub] = LRUCache(1024)
        self._policies: LRUCache[tuple[str, str], PolicyVersion] = LRUCache(4096)

    async def policy(self, client: Client, session: str) -> PolicyVersion:
        if session == BASE:
            return PolicyVersion()
        if (key := (client.team, session)) not in self._policies:
            require(session.count(".") == 2, "there is no such sampling session")
            request = pb.ListStatesRequest(name=f"{client.team}/runs/{session.replace('.', '/')}")
            self._policies[key] = (await client.call("ListStates", request)).states[0].policy
        return self._policies[key]

    async def sample(self, client: Client, body: bodies.Sample) -> tinker.TinkerSamples:
        given, ids = body.sampling_params, [n for chunk in body.prompt.chunks for n in chunk.tokens]
        most = self.context if given.max_tokens is None else given.max_tokens
        stop = [given.stop] if isinstance(given.stop, str) else given.stop
        texts = [each for each in stop or () if isinstance(each, str) and each]
        own_ids = [] if stop == [] else self._chat.stop_ids
        first = GenerateRequest(
            token_ids=ids,
            sampling=Sampling(temperature=given.temperature, top_p=given.top_p, max_tokens=most),
            policy=await self.policy(client, body.sampling_session_id),
            stop_token_ids=[*own_ids, *(each for each in stop or () if isinstance(each, int))],
            chunk_tokens=_CHUNK_TOKENS * bool(texts),
            group=secrets.token_hex(8),
            group_size=body.num_samples,
            model=self._model,
        )
        first.sampling.top_k, first.sampling.top_logprobs = (
            max(given.top_k, 0),
            body.topk_sample_logprobs,
        )
        seed = secrets.randbits(62) if given.seed is None else given.seed
        seeds = (derive_seed(seed, index) for index in range(body.num_samples))
        results = await rpc.gather(self._one(client, first, own, texts) for own in seeds)
        samples = tinker.TinkerSamples(sequences=map(_sequence, results))
        samples.prompt_cache_hit_tokens = results[0].cached_tokens
        if body.prompt_logprobs:
            samples.prompt_logprobs = await self._score(client, first, body.prompt_logprobs_last_n)
        return samples

    async def _one(
        self, client: Client, first: GenerateRequest, seed: int, stops: Sequence[str]
    ) -> GenerateResponse:
        request, whole = GenerateRequest(), GenerateResponse()
        request.CopyFrom(first)
        request.seed, reach = seed, max((len(stop.encode()) for stop in stops), default=0) + 1

        def watch(chunk: GenerateResponse) -> None:
            before = len(whole.token_ids)
            whole.MergeFrom(chunk)
            for end in range(before + 1, len(whole.token_ids) + 1) if stops else ():
                text = self._chat.tokenizer.decode(whole.token_ids[max(end - reach, 0) : end])
                if any(stop in text for stop in stops):
                    each = request.sampling.top_logprobs
                    del whole.token_ids[end:], whole.logprobs[end:]
                    del whole.top_token_ids[end * each :], whole.top_logprobs[end * each :]
                    whole.finish_reason = chunk.finish_reason = FINISH_REASON_STOP
                    return

        await watched(self._generate(client), request, watch)
        return whole

    async def _score(self, client: Client, first: GenerateRequest, last: int | None) -> bytes:
        scores = np.full(len(first.token_ids), np.nan, "<f4")
        if count := min(last or len(scores), len(scores) - 1):
            request = GenerateRequest(
                token_ids=first.token_ids, policy=first.policy, model=first.model
            )
            request.prompt_logprobs, request.sampling.top_p = count, 1
            (response,) = await watched(self._generate(client), request, lambda _: None)
            scores[-count:] = response.prompt_logprobs
        return scores.tobytes()

    def _generate(self, client: Client) -> Callable[[GenerateRequest], Call]:
        if client.token not in self._stubs:
            signed = rpc.signed(self._channel, client.token)
            self._stubs[client.token] = ManyStub(GenerationServiceStub(signed))
        metadata = rpc.trace_metadata(client.traceparent)
        return partial(self._stubs[client.token].Generate, metadata=metadata)


def _sequence(response: GenerateResponse) -> tinker.TinkerSequence:
    def packed(values: Sequence[float], dtype: str) -> bytes:
        return np.array(values, dtype).tobytes()

    sequence = tinker.TinkerSequence(
        stop_reason=int(response.finish_reason != FINISH_REASON_STOP),
        tokens=packed(response.token_ids, "<i4"),
        logprobs=packed(response.logprobs, "<f4"),
    )
    if response.top_token_ids:
        likeliest, length = sequence.topk_sampled_logprobs, len(response.token_ids)
        likeliest.token_ids = packed(response.top_token_ids, "<i4")
        likeliest.logprobs = packed(response.top_logprobs, "<f4")
        likeliest.k, likeliest.length = len(response.top_token_ids) // length, length
    return sequence
