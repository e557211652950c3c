"""Each team has threads of its own, so that none can keep another's work waiting for one."""

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from groupmesh.server.access import caller

T = TypeVar("T")
_THREADS: defaultdict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(4))


async def in_thread(work: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Does as `asyncio.to_thread` does, in the threads of the caller's team."""
    threads, context = _THREADS[caller().team.name], contextvars.copy_context()
    return await asyncio.wrap_future(threads.submit(context.run, work, *arguments, **options))
