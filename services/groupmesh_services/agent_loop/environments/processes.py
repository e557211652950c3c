"""Gives each episode a process of its own, forked from a host that has done the imports."""

import asyncio
import json
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from groupmesh.config.environment import Environment
from groupmesh.errors import UserError
from groupmesh.process.tether import kill_group, python_module, tethered
from groupmesh_services.agent_loop.environments.forking import READY

_LINE_BYTES = 2**26


class Instance:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.is_busy = False

    async def call(self, method: str, **arguments: Any) -> Any:
        self.is_busy = True
        self._writer.write(json.dumps({"method": method, "arguments": arguments}).encode() + b"\n")
        try:
            answer = json.loads(await self._reader.readuntil())
        except (asyncio.IncompleteReadError, ConnectionError):
            raise UserError(f"the environment's process died in {method}") from None
        self.is_busy = False
        if "error" in answer:
            raise UserError(f"the environment's {method}: {answer['error']}")
        return answer["result"]


class Host:
    def __init__(self, settings: Environment) -> None:
        self._settings, self._lock = settings, asyncio.Lock()
        self._folder = tempfile.TemporaryDirectory(prefix="groupmesh-")
        self._address = str(Path(self._folder.name, "socket"))
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        """Starts the host, unless it is running."""
        async with self._lock:
            if self._process and self._process.returncode is None:
                return
            Path(self._address).unlink(missing_ok=True)
            # It needs none of the worker's own credentials.
            variables = {k: v for k, v in os.environ.items() if not k.startswith("GROUPMESH_")}
            pipe = asyncio.subprocess.PIPE
            self._process = process = await asyncio.create_subprocess_exec(
                *tethered(*self._command(), self._address), stdin=pipe, stdout=pipe, env=variables
            )
            assert process.stdin and process.stdout
            process.stdin.write(
                self._settings.model_dump_json(include={"name", "options"}).encode()
            )
            process.stdin.close()
            if (said := (await process.stdout.readline()).decode().strip()) != READY:
                code = await process.wait()
                raise UserError(f"environment: {said or f'its process exited with {code}'}")

    async def close(self) -> None:
        if self._process and self._process.returncode is None:
            self._process.kill()
            await self._process.wait()
        self._folder.cleanup()

    @asynccontextmanager
    async def instance(self) -> AsyncIterator[Instance]:
        await self.start()
        reader, writer = await asyncio.open_unix_connection(self._address, limit=_LINE_BYTES)
        try:
            pid, instance = int(await reader.readuntil()), Instance(reader, writer)
            try:
                yield instance
            finally:
                kill_group(pid)
        finally:
            writer.close()
            with suppress(ConnectionError):
                await writer.wait_closed()

    def _command(self) -> list[str]:
        if self._settings.name != "verifiers":
            return python_module(f"{__package__}.host")
        if not os.access(python := self._settings.options["python"], os.X_OK):
            raise UserError(f"environment.options.python: there is no program {python}")
        return [python, "-P", str(Path(__file__).with_name("verifiers_host.py"))]
