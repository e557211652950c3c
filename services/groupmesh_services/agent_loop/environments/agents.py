"""The agents that play the config's `environment`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from groupmesh import rpc
from groupmesh.agents import AgentLoop, Episode
from groupmesh.config.environment import Environment, OpenEnvOptions
from groupmesh.config.sources import OBSERVATION
from groupmesh.errors import UserError
from groupmesh.media.intake import Intake
from groupmesh.media.marks import as_text
from groupmesh.protocol.seeds import derive_seed
from groupmesh_services.agent_loop.environments.games import ForkedGames, Games
from groupmesh_services.agent_loop.environments.openenv import OpenEnvGames
from groupmesh_services.agent_loop.environments.processes import Host
from groupmesh_services.agent_loop.external.lobby import Lobby
from groupmesh_services.agent_loop.external.session import Session

T = TypeVar("T")


@dataclass
class EnvironmentAgent(AgentLoop):
    """Each observation is a user's message, and each reply an action. The rewards add up."""

    games: Games
    room: asyncio.Semaphore
    timeout: float

    async def run(self, episode: Episode) -> None:
        # A column that only other sources have is null, and must not hide a default.
        row = {key: value for key, value in episode.row.items() if value is not None}
        row["seed"] = _seed(episode, derive_seed(episode.prompt.id) % 2**31)
        async with self.room, self.games.open() as game:
            first = as_text(episode.escape(await self._in_time("reset", game.reset(row))))
            asked = episode.messages[-2 if episode.messages[-1].get("prefix") else -1]
            if OBSERVATION in asked["content"]:
                asked["content"] = asked["content"].replace(OBSERVATION, first)
            else:
                asked["content"] += f"\n\n{first}"
            episode.reward = 0.0
            while True:
                reply = await episode.chat(schema=self.games.schema)
                outcome = await self._in_time("step", game.step(reply.content))
                episode.reward += outcome.reward
                if outcome.done:
                    return
                said = as_text(episode.escape(outcome.observation))
                episode.messages += [reply.message, {"role": "user", "content": said}]

    async def _in_time(self, method: str, call: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(call, self.timeout)
        except TimeoutError:
            raise UserError(f"{method} took longer than environment.timeout") from None


@dataclass
class VerifiersAgent(AgentLoop):
    """The environment runs its own loop against the endpoint. A row's seed is its task's index."""

    host: Host
    room: asyncio.Semaphore
    lobby: Lobby
    intake: Intake | None

    async def run(self, episode: Episode) -> None:
        async with self.room, self.lobby.open(episode, self.intake) as session:
            await rpc.gather([session.wait(), self._play(session)])

    async def _play(self, session: Session) -> None:
        episode = session.episode
        if (index := _seed(episode, -1)) < 0:
            raise UserError("a row needs a `seed`, which is the index of its task")
        endpoint = {"base_url": self.lobby.base_url, "key": session.key}
        try:
            async with self.host.instance() as instance:
                played = await instance.call(
                    "play", index=index, model=episode.config.model, **endpoint
                )
            episode.reward, episode.answer = played
        except UserError:
            if not session.is_out_of_budget:
                raise
            episode.reward = 0.0
        if not session.ended.done():
            session.ended.set_result(None)


def _seed(episode: Episode, default: int) -> int:
    """Returns the row's `seed`, which a table gives as text."""
    seed = episode.row.get("seed")
    try:
        return default if seed is None else int(str(seed))
    except ValueError:
        raise UserError(f"the row's seed is {seed!r:.40}, and not a whole number") from None


async def start_environment(
    settings: Environment, lobby: Lobby | None, intake: Intake | None
) -> tuple[Callable[[], AgentLoop], Callable[[], Awaitable[None]]]:
    """Returns what makes an episode's agent, and what ends all that they share."""
    room = asyncio.Semaphore(settings.parallel)
    agent: Callable[[], AgentLoop]
    shared: Host | Games
    if settings.name == "verifiers":
        if not lobby:
            raise UserError("environment: verifiers needs an engine, and not a chat server")
        agent = partial(VerifiersAgent, shared := Host(settings), room, lobby, intake)
    else:
        if settings.name == "openenv":
            shared = OpenEnvGames(OpenEnvOptions(**settings.options), settings.timeout)
        else:
            shared = ForkedGames(Host(settings), settings.timeout)
        agent = partial(EnvironmentAgent, shared, room, settings.timeout)
    try:
        await shared.start()
    except BaseException:
        await shared.close()
        raise
    return agent, shared.close
