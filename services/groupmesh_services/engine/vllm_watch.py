"""Notices a vLLM server that has frozen."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp

from groupmesh.process.heartbeat import Silence
from groupmesh.server.statuses import Refusal

_PROGRESS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\{.*", re.MULTILINE)
# A server that answers may be compiling kernels, or reading a long prompt on a CPU.
_PATIENCE = 5


async def until_frozen(
    metrics: Callable[[], Awaitable[str]],
    is_busy: Callable[[], bool],
    is_stopped: Callable[[], bool],
    deadline: float,
) -> str:
    """Returns how the server has frozen, once it has."""
    unanswered, unmoved = Silence(), Silence()
    while True:
        await asyncio.sleep(0.5)
        text = None
        with suppress(TimeoutError, aiohttp.ClientError, Refusal):
            async with asyncio.timeout(1.5):
                text = await metrics()
        if unanswered.after(text is None or is_stopped() or None) > deadline:
            return f"vLLM has been frozen for {deadline:g} s"
        progress = _PROGRESS.findall(text or "") if is_busy() else None
        if unmoved.after(progress or None) > _PATIENCE * deadline:
            return f"vLLM has had requests and made no token for {_PATIENCE * deadline:g} s"
