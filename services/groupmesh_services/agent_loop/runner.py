"""Runs one config's episodes: picks the agent, gives it an Episode, and sees how it ends."""

import asyncio
import inspect
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import grpc

from groupmesh import rpc
from groupmesh.agents import Episode, OutOfBudget, OverlongPrompt
from groupmesh.agents.conversations import Conversations
from groupmesh.agents.demonstrations import Demonstrations, length_of
from groupmesh.agents.episode import Kit
from groupmesh.agents.record import Budget, TokenRecord, Watch
from groupmesh.config import Config
from groupmesh.errors import UserError, suggest
from groupmesh.formats.object_store import key_of, uri_of
from groupmesh.media.intake import Intake
from groupmesh.media.marks import marks_of
from groupmesh.media.store import MediaStore
from groupmesh.models.chat import ChatFormat
from groupmesh.models.files import locate_model, model_limits
from groupmesh.models.teacher import check_teacher
from groupmesh.plugins.loading import locate
from groupmesh.process import tracing
from groupmesh.rpc.chat_server import ChatServer, ChatServerError
from groupmesh.runs.directory import RunDirectory
from groupmesh.tools.dialect import Dialect
from groupmesh.tools.toolbox import Toolbox
from groupmesh.v1 import types_pb2 as pb
from groupmesh.v1.events_pb2 import Event
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.verl.agents import VerlAgent
from groupmesh.vision.processor import MediaProcessor
from groupmesh_services.agent_loop.built_in import ToolAgent
from groupmesh_services.agent_loop.catalogue import Factory, load_agents
from groupmesh_services.agent_loop.environments.agents import start_environment
from groupmesh_services.agent_loop.external.agents import CommandAgent, ExternalAgent
from groupmesh_services.agent_loop.external.lobby import Lobby
from groupmesh_services.agent_loop.external.session import Abandoned
from groupmesh_services.agent_loop.plan_execute.agent import PlanExecuteAgent
from groupmesh_services.agent_loop.teacher import add_teacher_logprobs
from groupmesh_services.agent_loop.text_speaker import TextSpeaker
from groupmesh_services.server.multiplex import ManyStub
from groupmesh_services.server.resuming import watched

log = logging.getLogger(__name__)
_OFFERS = 3
# Not the agent's doing, so the whole group is tried again.
_FAULTS_OF_THE_MESH = (grpc.aio.AioRpcError, ChatServerError, OverlongPrompt)


@dataclass(frozen=True)
class GroupSpec:
    """What the episodes of one group have in common."""

    prompt: pb.Prompt
    sampling: pb.Sampling
    policy: pb.PolicyVersion
    group_size: int
    traceparent: str
    group: str


@dataclass(frozen=True)
class EpisodeRunner:
    kit: Kit
    agents: dict[str, Factory]
    model: ManyStub | ChatServer
    context_length: int | None = None
    close_environment: Callable[[], Awaitable[None]] | None = None

    @classmethod
    async def start(
        cls, config: Config, gateway: GenerationServiceStub, lobby: Lobby | None = None
    ) -> "EpisodeRunner":
        engine, chat, context = config.engine, None, None
        media = RunDirectory(Path(config.output_dir)).media
        if engine.kind != "openai":
            folder = await asyncio.to_thread(
                locate_model, config.model, config.model_revision, weights=False
            )
            pictures = await asyncio.to_thread(MediaProcessor.of, folder, config.vision, media)
            chat = await asyncio.to_thread(ChatFormat.of, folder, config, pictures)
            context = model_limits(folder).context
            if config.teacher:
                teacher = await asyncio.to_thread(check_teacher, chat, config.teacher.model)
                # An engine takes a prompt only if there is room for one more token.
                if theirs := model_limits(teacher).context:
                    context = min(theirs - 1, context or theirs)
        multimodal = not chat or chat.media_processor
        intake = Intake(MediaStore(media), config.vision) if multimodal else None
        outside: dict[str, Factory] = {}
        if lobby and chat:
            outside["external"] = partial(ExternalAgent, lobby, intake)
            if config.external.command:
                room = asyncio.Semaphore(config.external.parallel)
                outside["command"] = partial(CommandAgent, lobby, intake, room)
        may_call = bool(config.tools) or config.rollout.agent in outside
        close = None
        if config.environment:
            may_call |= config.environment.name == "verifiers"
            started = start_environment(config.environment, lobby if chat else None, intake)
            outside["environment"], close = await started
        try:
            agents = await load_agents(config, outside)
            kit = await _kit(config, chat, intake, may_call)
        except BaseException:
            if close:
                await close()
            raise
        if chat:
            return cls(kit, agents, ManyStub(gateway), context, close)
        server = ChatServer(engine.urls[0], engine.served_model or config.model, engine.api_key)
        return cls(kit, agents, server, None, close)

    async def close(self) -> None:
        await self.kit.toolbox.close()
        if self.close_environment:
            await self.close_environment()
        if isinstance(self.model, ChatServer):
            await self.model.close()

    def added_tokens(self) -> dict[str, int]:
        """Returns what each agent is known to add to a prompt."""
        kit, bare = self.kit, [{"role": "user", "content": "?"}]
        added = dict.fromkeys(self.agents, 0)
        for name, make in self.agents.items():
            if kit.chat and isinstance(agent := make(), ToolAgent | PlanExecuteAgent):
                whole = kit.dialect.spell_out(*agent.opening(kit.config, kit.toolbox.schemas, bare))
                added[name] = len(kit.chat.encode(*whole)) - len(kit.chat.encode(bare))
        return added

    async def fill(self, group: pb.Group, policy: pb.PolicyVersion) -> None:
        """Gives a training group its trajectories."""
        config, name = self.kit.config, secrets.token_hex(8)
        if config.algorithm.is_supervised:
            await self._fetch_media(group.prompt)
            group.trajectories.append(self._demonstration(group.prompt))
            return
        size = len(group.seeds)
        spec = GroupSpec(group.prompt, group.sampling, policy, size, group.traceparent, name)
        group.trajectories.extend(await rpc.gather(self.run(spec, seed) for seed in group.seeds))
        if config.teacher:
            assert isinstance(self.model, ManyStub)
            await add_teacher_logprobs(group, self.model, config.teacher.model, f"{name}-teacher")

    async def _fetch_media(self, prompt: pb.Prompt) -> None:
        if (intake := self.kit.intake) and key_of(intake.store.folder):
            texts = [{"content": m.content} for m in (*prompt.messages, *prompt.target)]
            await asyncio.to_thread(intake.store.fetch, marks_of(texts))

    def _demonstration(self, prompt: pb.Prompt) -> pb.Trajectory:
        trajectory = self._demonstrations.of(prompt)
        if (limit := self.context_length) and (length := length_of(trajectory)) > limit:
            raise OverlongPrompt(f"the row has {length} tokens, and the model's context is {limit}")
        return trajectory

    @cached_property
    def _demonstrations(self) -> Demonstrations:
        assert self.kit.chat
        return Demonstrations(self.kit.chat, self.kit.config.tool_calls, self.kit.toolbox.schemas)

    async def run(
        self, spec: GroupSpec, seed: int, on_event: Callable[[Event], object] | None = None
    ) -> pb.Trajectory:
        for _ in range(_OFFERS):
            try:
                return await self._attempt(spec, seed, on_event)
            except Abandoned as error:
                log.warning("an episode of prompt %s was abandoned: %s", spec.prompt.id, error)
        reward = pb.Reward(error=f"it was claimed and abandoned {_OFFERS} times")
        return pb.Trajectory(stop_reason=pb.FINISH_REASON_ERROR, reward=reward)

    async def _attempt(
        self, spec: GroupSpec, seed: int, on_event: Callable[[Event], object] | None
    ) -> pb.Trajectory:
        name = spec.prompt.agent or self.kit.config.rollout.agent or ""
        if name not in self.agents:
            raise UserError(
                f"prompt {spec.prompt.id}: no agent is {name!r}. {suggest(name, self.agents)}"
            )
        await self._fetch_media(spec.prompt)
        trajectory = pb.Trajectory()
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        with tracing.span(f"invoke_agent {name}", spec.traceparent, attributes) as span:
            episode = self._episode(spec, seed, trajectory, span.traceparent, on_event)
            agent = self.agents[name]()
            try:
                await self._within_limits(agent.run(episode), trajectory)
                episode._finish()
                if not trajectory.turns:
                    raise UserError("the episode ended without a reply from the model")
            except (*_FAULTS_OF_THE_MESH, Abandoned):
                raise
            except (Exception, SystemExit) as error:
                log.warning("the agent %s raised", name, exc_info=not isinstance(error, UserError))
                trajectory.stop_reason = pb.FINISH_REASON_ERROR
                reason = (
                    str(error) if isinstance(error, UserError) else locate(error, _file_of(agent))
                )
                trajectory.reward.error = f"agent {name}: {reason}"
                span.fail(trajectory.reward.error)
        return trajectory

    async def _within_limits(self, work: Awaitable[None], trajectory: pb.Trajectory) -> None:
        try:
            async with asyncio.timeout(self.kit.config.rollout.episode_seconds) as deadline:
                await work
        except OutOfBudget:
            pass
        except TimeoutError:
            if not deadline.expired():
                raise
            trajectory.stop_reason = pb.FINISH_REASON_TIME

    def _episode(
        self,
        spec: GroupSpec,
        seed: int,
        trajectory: pb.Trajectory,
        traceparent: str,
        on_event: Callable[[Event], object] | None,
    ) -> Episode:
        kit, model = self.kit, self.model
        if isinstance(model, ChatServer):
            speaker = TextSpeaker(model, kit, spec.sampling, seed, trajectory)
            return Episode(kit, spec.prompt, trajectory, speaker, None, traceparent, on_event)
        assert kit.chat

        async def generate(request: GenerateRequest, watch: Watch | None) -> list[GenerateResponse]:
            with tracing.span("turn", traceparent) as span:
                metadata = rpc.trace_metadata(span.traceparent)
                if watch:
                    return await watched(partial(model.Generate, metadata=metadata), request, watch)
                return await rpc.collect(model.Generate, request, busy_too=True, metadata=metadata)

        first = GenerateRequest(
            sampling=spec.sampling,
            policy=spec.policy,
            stop_token_ids=kit.chat.stop_ids,
            seed=seed,
            session=secrets.token_hex(8),
            group=spec.group,
            group_size=spec.group_size,
            model=kit.config.model,
            media_uri=uri_of(kit.intake.store.folder) if kit.intake else "",
        )
        budget = Budget(kit.config.rollout.prompt_length, self.context_length)
        record = TokenRecord(trajectory, first, budget, generate)
        conversations = Conversations(
            record, kit.chat, kit.dialect, kit.config.rollout.reasoning_length
        )
        return Episode(kit, spec.prompt, trajectory, conversations, record, traceparent, on_event)


async def _kit(
    config: Config, chat: ChatFormat | None, intake: Intake | None, may_call: bool
) -> Kit:
    # plan_execute writes its own prompts, so the template need not know tools.
    calls = config.tool_calls
    if config.rollout.agent == "plan_execute":
        calls = calls.model_copy(update={"prompted": True})
    dialect = Dialect.of(chat, calls) if may_call else Dialect()
    if may_call:
        log.info(
            "tool calls are %s, %s", dialect.format, "native" if dialect.native else "prompted"
        )
    return Kit(config, chat, dialect, await Toolbox.start(config.tools, config.tool_calls), intake)


def _file_of(agent: object) -> str:
    return inspect.getfile(agent.wrapped if isinstance(agent, VerlAgent) else type(agent))
