"""Chat with a run's latest weights, for a team's key. Nothing is recorded."""

import itertools
import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import grpc

from groupmesh import rpc
from groupmesh.agents.conversations import Conversations
from groupmesh.agents.record import (
    Budget,
    Generate,
    OutOfBudget,
    OverlongPrompt,
    TokenRecord,
    Watch,
    set_sampling,
)
from groupmesh.agents.replies import Question, Reply
from groupmesh.config import Config
from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat, keep_torch_out
from groupmesh.models.files import locate_model, model_limits
from groupmesh.protocol.seeds import derive_seed
from groupmesh.server.access import Caller
from groupmesh.server.statuses import Refusal
from groupmesh.server.threads import in_thread
from groupmesh.tools.dialect import Dialect
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.runs_pb2 import GetRunRequest, ListRunsRequest
from groupmesh.v1.runs_pb2_grpc import RunServiceStub
from groupmesh.v1.types_pb2 import PolicyVersion, Sampling, Trajectory
from groupmesh_services.gateway.servicer import Gateway
from groupmesh_services.server import apis
from groupmesh_services.server.apis.answer import Answer, OnDelta, chat_options
from groupmesh_services.server.apis.exchange import Call, Exchange, Setting
from groupmesh_services.server.apis.reading import bad, out_of_room

_DEFAULT_CONTEXT = 8192
# Text has about 4 characters a token. With more than this for each token of the context, it is
# refused without being encoded. JSON may spell a character with 6 bytes.
_CHARACTERS_PER_TOKEN, _SPARE_BYTES = 16, 2**18
# A longer body is read and encoded in a thread.
_SHORT_BYTES = 2**12


@lru_cache(maxsize=16)
def _tokenizer(model: str, revision: str | None, variables: str) -> tuple[ChatFormat, int]:
    keep_torch_out()
    folder = locate_model(model, revision, weights=False)
    chat = ChatFormat(folder, variables=json.loads(variables))
    return chat, model_limits(folder).context or _DEFAULT_CONTEXT


class LatestPolicy:
    """The coordinator is asked with the caller's own token, so it decides what they may see."""

    def __init__(self, gateway: Gateway, coordinator: str | None) -> None:
        self._gateway = gateway
        self._stub = RunServiceStub(rpc.connect(coordinator, token="")) if coordinator else None

    async def runs(self, who: Caller, token: str) -> list[str]:
        if not self._stub:
            return []
        request = ListRunsRequest(parent=who.team.name or "teams/local", page_size=1000)
        listed = await self._stub.ListRuns(request, metadata=rpc.bearer(token))
        return [run.name.rpartition("/")[2] for run in listed.runs]

    async def answer(
        self, who: Caller, token: str, path: str, given: dict[str, Any], size: int, traceparent: str
    ) -> Answer:
        name = given.get("model")
        if not self._stub or not isinstance(name, str) or not name.isascii():
            raise Refusal(grpc.StatusCode.NOT_FOUND, "model: name a run, as /v1/models lists them")
        whole_name = (
            name if name.startswith("teams/") else f"{who.team.name or 'teams/local'}/runs/{name}"
        )
        run = (
            await self._stub.GetRun(GetRunRequest(name=whole_name), metadata=rpc.bearer(token))
        ).run
        config = Config.model_validate_json(run.config_json)
        if config.chat_template:  # It is the team's code, and this is a shared service.
            raise bad("model", "a run with its own chat_template is served only in episodes")
        chat, context = await in_thread(
            _tokenizer, config.model, config.model_revision, json.dumps(config.chat_template_kwargs)
        )

        generate = partial(self._generate, who, traceparent)
        served = _ServedRun(config, run.policy, chat, context, generate)

        def checked() -> Exchange:
            if size > 6 * _CHARACTERS_PER_TOKEN * context + _SPARE_BYTES:
                raise out_of_room(f"the model's context is {context} tokens")
            exchange = apis.ROUTES[path](given, Setting(name))
            served.check(exchange.call, must_fit=path in apis.SAMPLING)
            return exchange

        async def read() -> Exchange:
            return checked() if size < _SHORT_BYTES else await in_thread(checked)

        return Answer(path, read, served)

    async def _generate(
        self, who: Caller, traceparent: str, request: GenerateRequest, watch: Watch | None
    ) -> list[GenerateResponse]:
        responses: list[GenerateResponse] = []
        passed = GenerateRequest()
        passed.CopyFrom(request)
        self._gateway.charge_to(who, passed)

        async def write(response: GenerateResponse) -> None:
            responses.append(response)
            if watch:
                watch(response)  # If that ends the response, the gateway cancels the rest.

        await self._gateway.generate(passed, write, traceparent, None)
        return responses


@dataclass(frozen=True)
class _ServedRun:
    config: Config
    policy: PolicyVersion
    chat: ChatFormat
    context: int
    generate: Generate
    choices: Iterator[int] = field(default_factory=itertools.count)

    async def reply(self, call: Call, on_delta: OnDelta | None) -> Reply:
        try:
            reply = await self._conversations(call, next(self.choices)).answer(
                Question(**chat_options(call, on_delta))
            )
        except (OutOfBudget, OverlongPrompt):
            raise out_of_room(f"the model's context is {self.context} tokens") from None
        # Clients match results to calls by id, and there is no count of turns here to make one
        # from. Mistral's templates want nine letters or digits.
        for entry in reply.message.get("tool_calls", ()):
            entry["id"] = secrets.token_hex(5)[:9]
        return reply

    async def count_tokens(self, call: Call) -> int:
        return self._conversations(call).count_tokens(Question(call.messages, call.tools))

    def check(self, call: Call, must_fit: bool) -> None:
        """Encodes the prompt, which the chat format then remembers for `reply`."""
        too_long = out_of_room(f"the model's context is {self.context} tokens")
        text = json.dumps([call.messages, call.tools], ensure_ascii=False)
        if len(text) > self.context * _CHARACTERS_PER_TOKEN:
            raise too_long
        with suppress(UserError):  # `reply` says so in the API's own words.
            count = self._conversations(call).count_tokens(Question(call.messages, call.tools))
            if must_fit and count >= self.context:
                raise too_long

    def _conversations(self, call: Call, choice: int = 0) -> Conversations:
        chat, context = self.chat, self.context
        most = min(call.max_tokens or self.config.rollout.response_length, context)
        first = GenerateRequest(
            seed=secrets.randbits(62),
            sampling=Sampling(temperature=1, top_p=1, max_tokens=most),
            policy=self.policy,
            stop_token_ids=chat.stop_ids,
            model=self.config.model,
        )
        set_sampling(first, call.sampling)
        if choice:
            first.seed = derive_seed(first.seed, choice)
        record = TokenRecord(Trajectory(), first, Budget(context, context), self.generate)
        dialect = Dialect.of(chat, self.config.tool_calls) if call.tools else Dialect()
        return Conversations(record, chat, dialect, self.config.rollout.reasoning_length)
