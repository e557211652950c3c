"""The `external` agent, which waits to be claimed, and `command`, which runs a program."""

import asyncio
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from typing import IO

from groupmesh import rpc
from groupmesh.agents import AgentLoop, Episode
from groupmesh.errors import UserError
from groupmesh.media.intake import Intake
from groupmesh.process.tether import kill_group, tethered
from groupmesh.protocol.prompts import last_message
from groupmesh_services.agent_loop.external.lobby import Lobby
from groupmesh_services.agent_loop.external.session import Session

_ANSWER_BYTES, _ERROR_BYTES = 2**20, 500
_ANTHROPIC_SETTINGS = ("API_KEY", "AUTH_TOKEN", "BASE_URL")


@dataclass
class ExternalAgent(AgentLoop):
    lobby: Lobby
    intake: Intake | None

    async def run(self, episode: Episode) -> None:
        async with self.lobby.open(episode, self.intake) as session:
            await self.lobby.offer(session)
            await session.wait()


@dataclass
class CommandAgent(ExternalAgent):
    room: asyncio.Semaphore

    async def run(self, episode: Episode) -> None:
        async with self.room, self.lobby.open(episode, self.intake) as session:
            await rpc.gather([session.wait(), self._program(session)])

    async def _program(self, session: Session) -> None:
        episode, config = session.episode, session.episode.config
        program, *arguments = config.external.command
        # It needs none of the worker's own credentials.
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith("GROUPMESH_")
        }
        environment |= {
            "OPENAI_BASE_URL": self.lobby.base_url,
            "OPENAI_API_BASE": self.lobby.base_url,  # LangChain prefers this name.
            "OPENAI_API_KEY": session.key,
            "OPENAI_MODEL": config.model,
            # Or the Agents SDK would send each episode and its key to OpenAI.
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        # An agent that has its own key may use Anthropic's models as judges or as users.
        has_own = any(environment.get(f"ANTHROPIC_{name}") for name in _ANTHROPIC_SETTINGS)
        if not has_own if config.external.anthropic is None else config.external.anthropic:
            environment.pop("ANTHROPIC_AUTH_TOKEN", None)
            environment |= {
                "ANTHROPIC_BASE_URL": self.lobby.base_url.removesuffix("/v1"),
                "ANTHROPIC_API_KEY": session.key,
                "ANTHROPIC_MODEL": config.model,
            }
        with (
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as errors,
            tempfile.TemporaryFile() as task,
            tempfile.NamedTemporaryFile("w") as whole,
        ):
            json.dump({"id": episode.prompt.id, "messages": episode.messages}, whole)
            whole.flush()
            task.write(last_message(episode.prompt).encode() + b"\n")
            task.seek(0)
            process = await asyncio.create_subprocess_exec(
                *tethered(sys.executable if program == "python" else program, *arguments),
                stdin=task,
                stdout=output,
                stderr=errors,
                cwd=config.external.folder,
                env=environment | {"GROUPMESH_TASK_FILE": whole.name},
                start_new_session=True,
            )
            try:
                code = await process.wait()
            finally:
                kill_group(process.pid)
            # An agent that crashes because its budget ran out is scored as it stands.
            if code and not session.is_out_of_budget:
                raise UserError(f"{program} exited with {code}: {_last_lines(errors)}")
            episode.answer = None if code else _end_of(output, _ANSWER_BYTES).strip() or None
        if not session.ended.done():
            session.ended.set_result(None)


def _end_of(file: IO[bytes], size: int) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
    return file.read().decode(errors="replace")


def _last_lines(file: IO[bytes]) -> str:
    """Returns whole lines, unless the last alone is too long."""
    text = _end_of(file, _ERROR_BYTES).rstrip()
    return (text.split("\n", 1)[-1] if file.tell() > _ERROR_BYTES else text).strip()
