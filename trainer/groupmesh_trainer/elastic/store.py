"""Keeps torch.distributed's key-value store in the coordinator, so that it dies with no node."""

import secrets
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import grpc
from torch import distributed

from groupmesh import rpc
from groupmesh.v1 import training_pb2 as pb
from groupmesh.v1.training_pb2_grpc import RendezvousServiceStub

_POLL_SECONDS = 0.02
_RECEIPTS = 8192


class CoordinatorStore(distributed.Store):  # type: ignore[misc, name-defined]
    """An empty value and a missing one are the same, as torch's compare-and-set has it."""

    def __init__(self, coordinator: str, run: str, prefix: str) -> None:
        super().__init__()
        self._stub = RendezvousServiceStub(rpc.connect_blocking(coordinator))
        self._run, self._prefix = run, prefix

    def peek(self, key: str) -> bytes:
        request = pb.GetValueRequest(run=self._run, key=self._prefix + key)
        value: bytes = self._call(self._stub.GetValue, request).value
        return value

    def swap(self, key: str, expected: bytes | None, value: bytes) -> bytes:
        """Sets the key if it holds what is expected, and returns what it holds afterwards."""
        request = pb.SetValueRequest(
            run=self._run, key=self._prefix + key, value=value, expected=expected
        )
        held: bytes = self._call(self._stub.SetValue, request).value
        return held

    def set(self, key: str, value: str | bytes) -> None:
        self.swap(key, None, b"=" + _bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.peek(key)[1:]

    def add(self, key: str, value: int) -> int:
        """The value is the total, and a receipt for each recent addition. So one whose reply was
        lost counts once, even if others have added since."""
        held, mark = self.peek(key), secrets.token_hex(6).encode()
        while True:
            total, *receipts = held[1:].split() or [b"0"]
            if own := next((r for r in receipts if r.startswith(mark)), None):
                return int(own.removeprefix(mark))
            if not value and held:
                return int(total)
            after = b"%d" % (int(total) + value)
            held = self.swap(
                key, held, b" ".join([b"=" + after, *receipts[-_RECEIPTS:], mark + after])
            )

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        expected = b"=" + _bytes(expected_value) if expected_value else b""
        return self.swap(key, expected, b"=" + _bytes(desired_value))[1:] or _bytes(expected_value)

    def check(self, keys: Sequence[str]) -> bool:
        return all(map(self.peek, keys))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout or self.timeout).total_seconds()
        pause = _POLL_SECONDS
        for key in keys:
            while not self.peek(key):
                if time.monotonic() > deadline:
                    raise distributed.DistStoreError(f"nobody set {key} in time")
                time.sleep(pause := min(1.2 * pause, 0.2))

    def delete_key(self, key: str) -> bool:
        return not self.swap(key, None, b"")

    def clone(self) -> "CoordinatorStore":
        return self

    def _call(self, method: Any, request: Any) -> Any:
        while True:
            try:
                return method(request)
            except grpc.RpcError as error:
                if not rpc.is_outage(error):
                    raise
            time.sleep(0.2)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
