"""An agent-loop worker in the test's process, in front of a model that says what it is told to."""

import asyncio

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.models.chat import ChatFormat
from groupmesh.v1 import types_pb2 as pb
from groupmesh.v1.generation_pb2 import GenerateResponse
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.rollout_pb2 import RolloutRequest
from groupmesh.v1.rollout_pb2_grpc import RolloutServiceStub
from groupmesh_services.agent_loop.runner import EpisodeRunner
from groupmesh_services.agent_loop.servicer import Rollouts
from groupmesh_services.server.multiplex import ManyServicer
from groupmesh_services.worker.run_cache import RunCache
from tests.support.builders import settings
from tests.support.models import TURN_END


class ScriptedModel(ManyServicer):
    """`script` is a list of replies, as text or ids, or a function from the prompt to one.

    If it is `constrained`, it claims to follow grammars, so that its script is held to them. A
    stream waits for `proceed` after `pause_after` tokens.
    """

    def __init__(self, folder, script, constrained=False):
        self.constrained, self.pause_after = constrained, None
        self.proceed, self.cancelled = asyncio.Event(), asyncio.Event()
        self.chat, self.requests, self.prompts = ChatFormat(folder), [], []
        replies = iter(script) if isinstance(script, list) else None
        self._script = (lambda _: next(replies)) if replies else script

    async def Generate(self, request, context):
        self.requests.append(request)
        self.prompts.append(self.chat.decode(request.token_ids, special=True))
        reply = self._script(self.prompts[-1])
        whole = [*self.chat.encode_text(reply), TURN_END] if isinstance(reply, str) else reply
        ids = whole[: request.sampling.max_tokens]
        reason = pb.FINISH_REASON_STOP if ids == whole else pb.FINISH_REASON_LENGTH
        size = request.chunk_tokens or len(ids)
        for start in range(0, len(ids), size):
            if start == self.pause_after:
                try:
                    await self.proceed.wait()
                except asyncio.CancelledError:
                    self.cancelled.set()
                    raise
            chunk, top = ids[start : start + size], request.sampling.top_logprobs
            response = GenerateResponse(
                token_ids=chunk,
                logprobs=[-1.0] * len(chunk),
                top_token_ids=[token + rank for token in chunk for rank in range(top)],
                top_logprobs=[-1.0 - rank for _ in chunk for rank in range(top)],
                finish_reason=reason if start + size >= len(ids) else None,
                constrained=self.constrained and bool(request.grammar),
                policy=request.policy,
                engine="e1",
            )
            await context.write(response)


class Worker:
    def __init__(self, serve, folder, model):
        self._serve, self.folder, self._model = serve, folder, model
        self.runners = None

    async def start(self, script, engine=None, **dotted):
        given = settings(
            self._model,
            **{"rollout__response_length": 900, "rollout__prompt_length": 8000} | dotted,
        )
        self.config = Config.model_validate(given, context={"folder": self.folder})
        self.model = engine or ScriptedModel(self._model, script)
        gateway = GenerationServiceStub((await self._serve(self.model))[1])
        (self.folder / "config.json").write_text("{}")
        self.runners = RunCache(
            lambda _: EpisodeRunner.start(self.config, gateway), self.folder / "config.json", None
        )
        await self.runners.warm()
        self.stub = RolloutServiceStub((await self._serve(Rollouts(self.runners)))[1])
        return self

    async def episodes(self, text="hi", seeds=(1,), **fields):
        prompt = pb.Prompt(
            messages=[{"role": "user", "content": text}], ground_truth_json='"Z"', **fields
        )
        sampling = pb.Sampling(
            temperature=0.7, top_p=0.9, max_tokens=self.config.rollout.response_length
        )
        request = RolloutRequest(prompt=prompt, sampling=sampling, seeds=seeds)
        return [response.trajectory for response in await rpc.collect(self.stub.Rollout, request)]

    async def episode(self, *arguments, **fields):
        return (await self.episodes(*arguments, **fields))[0]

    async def close(self):
        for runner in self.runners.built() if self.runners else ():
            await runner.close()
