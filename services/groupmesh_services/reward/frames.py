"""The pipe between the service and a scoring process: a length, then that many bytes.

The service sends the term as JSON, and is told as JSON whether it loaded. Then each batch is a
list of tags and a group size, followed by each tag's ScoreRequests. Each group is answered with
its tag and its Rewards, in any order. The tag 0 says that the process can take another batch.
"""

import asyncio
import struct
from typing import BinaryIO

#: Groups that one process has open, past which it is sent no batch.
MOST_WAITING = 1024
_LENGTH = struct.Struct("!I")


def frame(content: bytes) -> bytes:
    return _LENGTH.pack(len(content)) + content


def read_frame(pipe: BinaryIO) -> bytes:
    if len(header := pipe.read(_LENGTH.size)) < _LENGTH.size:
        raise EOFError
    return pipe.read(_LENGTH.unpack(header)[0])


async def receive_frame(pipe: asyncio.StreamReader) -> bytes:
    return await pipe.readexactly(_LENGTH.unpack(await pipe.readexactly(_LENGTH.size))[0])
