"""Counts each team's tokens, for Prometheus and for the coordinator."""

import asyncio
from collections import defaultdict

import grpc
from prometheus_client import Counter

from groupmesh import rpc
from groupmesh.v1.teams_pb2 import ReportUsageRequest, Usage
from groupmesh.v1.teams_pb2_grpc import TeamServiceStub

_TOKENS = Counter(
    "groupmesh_tokens", "Of context, of context that was cached, and sampled", ["team", "kind"]
)
_REPORT_SECONDS = 2


class Meter:
    def __init__(self) -> None:
        # Requests, context, cached and sampled tokens. Plain numbers cost a request least.
        self._unreported: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0, 0])

    def add(self, team: str, context: int, cached: int, sampled: int) -> None:
        counts = self._unreported[team]
        counts[:] = counts[0] + 1, counts[1] + context, counts[2] + cached, counts[3] + sampled

    async def keep_reporting(self, coordinator: str | None) -> None:
        stub = TeamServiceStub(rpc.connect(coordinator)) if coordinator else None
        report = ReportUsageRequest()
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            while self._unreported:
                team, (requests, *tokens) = self._unreported.popitem()
                for kind, count in zip(("context", "cached", "sampled"), tokens, strict=True):
                    _TOKENS.labels(team.removeprefix("teams/"), kind).inc(count)
                if team and stub:
                    usage: Usage = report.usage[team]
                    usage.requests += requests
                    usage.context_tokens += tokens[0]
                    usage.sampled_tokens += tokens[2]
            try:
                if stub and report.usage:
                    await stub.ReportUsage(report, timeout=10)
                    report.Clear()
            except grpc.aio.AioRpcError:
                continue  # It goes with the next one.
