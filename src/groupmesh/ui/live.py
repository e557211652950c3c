"""Asks a live mesh for a run's queues, and for its engines."""

from contextlib import suppress
from typing import Any

import grpc

from groupmesh import rpc
from groupmesh.v1 import runs_pb2
from groupmesh.v1.engines_pb2 import ListEnginesRequest
from groupmesh.v1.engines_pb2_grpc import GatewayServiceStub
from groupmesh.v1.runs_pb2_grpc import RunServiceStub


def live_view(coordinator: str, gateway: str | None, token: str | None, run: str) -> dict[str, Any]:
    """Returns `queues` and `engines`, leaving out what cannot be had."""
    found: dict[str, Any] = {}
    channels = [
        rpc.connect_blocking(address, token) for address in (coordinator, gateway) if address
    ]
    with suppress(grpc.RpcError):
        queues = RunServiceStub(channels[0]).GetQueues(
            runs_pb2.GetQueuesRequest(name=run), timeout=2
        )
        found["queues"] = {"to sample": queues.to_sample, "to score": queues.to_score}
        if gateway:
            found["engines"] = [
                {
                    "address": view.address,
                    "state": "asleep"
                    if view.status.asleep
                    else "draining"
                    if view.draining
                    else "up"
                    if view.healthy
                    else "down",
                    "requests": view.status.requests,
                    "cache_use": view.status.cache_use,
                }
                for view in GatewayServiceStub(channels[1])
                .ListEngines(ListEnginesRequest(), timeout=2)
                .engines
            ]
    for channel in channels:
        channel.close()
    return found
