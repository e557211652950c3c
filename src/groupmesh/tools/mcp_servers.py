"""An MCP server's tools, over stdio or HTTP. A worker's episodes share one connection."""

import asyncio
import json
import os
from contextlib import AsyncExitStack
from typing import Any

from groupmesh.config.tools import McpOptions
from groupmesh.errors import UserError, describe, suggest
from groupmesh.tools.tool import ToolFailed, ToolOutput, ToolSource, ToolSpec

_START_SECONDS = 120


class McpServer(ToolSource):
    def __init__(self, options: McpOptions) -> None:
        self._options = options
        self._connection: asyncio.Future[Any] | None = None
        self._holders: set[asyncio.Task[None]] = set()
        self._hang_up = asyncio.Event()

    async def start(self) -> None:
        try:
            from mcp import Client  # noqa: F401  Version 1 lacks it.
        except ImportError:
            advice = "`pip install 'mcp>=2.4,<3'`"
            raise UserError(f"MCP tools need the official package: {advice}") from None
        listed: dict[str, Any] = {}
        cursor, asked = None, set[str | None]()
        try:
            async with asyncio.timeout(_START_SECONDS):
                # An empty cursor is a cursor, though older servers also end a list with one.
                while cursor not in asked:
                    asked.add(cursor)
                    page = await (await self._client()).list_tools(cursor=cursor)
                    listed |= {tool.name: tool for tool in page.tools}
                    cursor = page.next_cursor
        except Exception as error:
            server = self._options.url or " ".join(self._options.command)
            raise UserError(f"the MCP server {server} does not answer: {_cause(error)}") from None
        for name in self._options.only:
            if name not in listed:
                raise UserError(f"the MCP server has no tool {name!r}. {suggest(name, listed)}")
        chosen = [listed[name] for name in self._options.only or listed]
        self.specs = [ToolSpec(t.name, t.description or "", t.input_schema) for t in chosen]

    async def close(self) -> None:
        self._hang_up.set()
        if self._holders:
            await asyncio.wait(self._holders, timeout=5)

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolOutput:
        client, hang_up = await self._client(), self._hang_up
        try:
            result = await client.call_tool(name, arguments)
        except Exception as error:
            # Servers give a lost session and a failed call the same codes, so only asking tells.
            try:
                await client.list_tools(cache_mode="bypass")
            except Exception:
                hang_up.set()  # The next call connects again.
            raise ToolFailed(_cause(error)) from error
        images = [
            {"type": "image", "url": f"data:;base64,{part.data}"}
            for part in result.content
            if part.type == "image"
        ]
        text = "\n".join(_text(part) for part in result.content if part.type != "image")
        if not text and not images and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolFailed(text)
        return ToolOutput(text, media=images)

    async def _client(self) -> Any:
        if self._connection is None or self._hang_up.is_set():
            self._connection = asyncio.get_running_loop().create_future()
            self._hang_up = asyncio.Event()
            holder = asyncio.create_task(self._hold(self._connection, self._hang_up))
            self._holders.add(holder)
            holder.add_done_callback(self._holders.discard)
        return await asyncio.shield(self._connection)

    async def _hold(self, connection: asyncio.Future[Any], hang_up: asyncio.Event) -> None:
        """A client has to be closed by the task that opened it."""
        from mcp import Client

        try:
            async with AsyncExitStack() as stack:
                connection.set_result(
                    await stack.enter_async_context(Client(await self._to(stack)))
                )
                await hang_up.wait()
        except Exception as error:
            if not connection.done():
                connection.set_exception(ToolFailed(_cause(error)))
        finally:
            hang_up.set()

    async def _to(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp import StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        options = self._options
        if not options.url:
            program, *arguments = options.command
            environment = {key: os.path.expandvars(value) for key, value in options.env.items()}
            return StdioServerParameters(
                command=program, args=arguments, env=environment, cwd=options.folder
            )
        headers = {key: os.path.expandvars(value) for key, value in options.headers.items()}
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
        # A result is one event, and a screenshot can pass the default limit of 1 MiB.
        return streamable_http_client(options.url, http_client=http, max_sse_event_size=None)


def _text(part: Any) -> str:
    if part.type == "resource_link":
        return str(part.uri)
    return str(getattr(getattr(part, "resource", part), "text", f"[{part.type} left out]"))


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, ToolFailed) else describe(error)
