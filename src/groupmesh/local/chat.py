"""`groupmesh chat`: an engine and a gateway answer each line with one of a run's steps."""

import logging
import secrets
import sys
from collections.abc import Generator, Iterator

import grpc

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.config.engine import EngineSettings
from groupmesh.errors import GroupmeshError
from groupmesh.local.mesh import Mesh, scratch_folder
from groupmesh.models.chat import ChatFormat, keep_torch_out
from groupmesh.models.files import locate_model, model_limits
from groupmesh.protocol.messages import Messages
from groupmesh.runs.references import resolve_reference
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.types_pb2 import FINISH_REASON_LENGTH, Sampling

log = logging.getLogger(__name__)


class _Conversation:
    """Keeps the turns so far, and frames them as the run framed its rows."""

    def __init__(self, config: Config, chat: ChatFormat, room: int) -> None:
        self._chat, self._room, data = chat, room, config.data
        self._system = [{"role": "system", "content": data.system_prompt}] * bool(
            data.system_prompt
        )
        self._prefill = data.prefill if isinstance(data.prefill, str) else ""
        self._turns: list[dict[str, str]] = []

    def ask(self, text: str) -> list[int] | None:
        """Returns the prompt without the oldest turns that do not fit, or None if `text` won't."""
        begun = [{"role": "assistant", "content": self._prefill, "prefix": True}]
        turns = [*self._turns, {"role": "user", "content": text}]
        for first in range(0, len(turns), 2):
            messages: Messages = [*self._system, *turns[first:], *begun * bool(self._prefill)]
            if len(ids := self._chat.encode(messages)) <= self._room:
                if first:
                    log.warning("the context is full, so the oldest turns are left out")
                self._turns = turns[first:]
                return ids
        return None

    def hear(self, token_ids: list[int]) -> str:
        reply = self._prefill + self._chat.decode(token_ids)
        self._turns.append({"role": "assistant", "content": reply})
        return reply


def chat(reference: str, temperature: float, max_tokens: int | None) -> Generator[str, None, None]:
    """Yields a reply for each line of standard input that is not blank."""
    kept = resolve_reference(reference)
    config = kept.directory.read().config
    config.engine = EngineSettings(kind="builtin")  # The run's own may have been for a cluster.
    keep_torch_out()
    folder = locate_model(config.model, config.model_revision)
    context = model_limits(folder).context or 2**31
    length = min(max_tokens or config.rollout.response_length, context // 2)
    with scratch_folder() as scratch, Mesh(scratch, scratch / "logs", queues=False) as mesh:
        mesh.start_engines(config)
        template = ChatFormat.of(folder, config)
        conversation = _Conversation(config, template, context - length)
        mesh.wait_for(*mesh.engines)
        log.info("Chatting with step %d of %s. Ctrl-D ends it", kept.step, kept.directory.root)
        for line in _lines():
            if (prompt := conversation.ask(line)) is None:
                log.warning("that line is skipped: the model's context is %d tokens", context)
                continue
            request = GenerateRequest(
                token_ids=prompt,
                sampling=Sampling(temperature=temperature, top_p=1, max_tokens=length),
                policy=kept.policy,
                stop_token_ids=template.stop_ids,
                seed=secrets.randbits(62),
            )
            yield conversation.hear(mesh.supervisor.watch(_reply(mesh.address["gateway"], request)))


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if text := line.decode("utf-8-sig", errors="replace").strip():
            yield text


async def _reply(gateway: str, request: GenerateRequest) -> list[int]:
    async with rpc.connect(gateway) as channel:
        try:
            parts = await rpc.collect(GenerationServiceStub(channel).Generate, request)
        except grpc.aio.AioRpcError as error:
            raise GroupmeshError(rpc.reason_for(error)) from None
    if parts[-1].finish_reason == FINISH_REASON_LENGTH:
        log.warning(
            "the reply was cut off at %d tokens. See --max-tokens", request.sampling.max_tokens
        )
    return [token for part in parts for token in part.token_ids]
