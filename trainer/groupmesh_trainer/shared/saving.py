"""Saves a tenant's weights. Only the copy is made on the device, and the rest holds up nobody."""

import math
import re
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import grpc

from groupmesh import rpc
from groupmesh.formats import object_store
from groupmesh.runs.mirror import pull_history
from groupmesh.server.access import caller
from groupmesh.server.links import refuse_links
from groupmesh.server.statuses import Refusal, require
from groupmesh.server.threads import in_thread
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1.runs_pb2 import CreateRunRequest
from groupmesh.v1.runs_pb2_grpc import RunServiceStub
from groupmesh.v1.teams_pb2 import GetUsageRequest
from groupmesh.v1.teams_pb2_grpc import TeamServiceStub
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.checkpoint.disk import disk_errors, whole_or_absent
from groupmesh_trainer.loop.probe import make_probe
from groupmesh_trainer.shared.states import States, label_id
from groupmesh_trainer.shared.tenant import Tenant

Release = Callable[[], None]


class Saving:
    def __init__(self, states: States, runs: RunServiceStub, teams: TeamServiceStub) -> None:
        self._states, self._runs, self._teams = states, runs, teams

    async def save(
        self, tenant: Tenant, request: pb.SaveStateRequest, release: Release
    ) -> pb.SaveStateResponse:
        """Calls `release` once the weights have been copied."""
        with disk_errors(Path(tenant.run)):
            how = self._for_loop if tenant.has_loop else self._for_client
            return pb.SaveStateResponse(state=await how(tenant, request, release))

    async def _for_loop(
        self, tenant: Tenant, request: pb.SaveStateRequest, release: Release
    ) -> pb.SavedState:
        given, run = request.version, tenant.run
        require(
            given.step >= 0 and re.fullmatch("[0-9a-f]{1,64}", given.attempt), "version is wrong"
        )
        version = PolicyVersion(run=run, step=given.step, attempt=given.attempt)
        if given.HasField("probe"):
            version.probe.CopyFrom(given.probe)
        kind = "checkpoints" if request.with_optimizer else "weights"
        folder = await in_thread(self._states.new_folder, run, kind, given.step, given.attempt)
        if not request.with_optimizer:
            return pb.SavedState(policy=await _publish(tenant, folder, version, release))
        directory = self._states.directory(run)
        await in_thread(refuse_links, directory.checkpoints)
        await in_thread(refuse_links, directory.evaluations)
        await in_thread(pull_history, directory)  # They say which steps have to stay.
        start = partial(
            tenant.adapter.saver.start, folder, version, passed_over=request.passed_over[:]
        )
        await _checkpoint(tenant, start, release)
        return pb.SavedState()

    async def _for_client(
        self, tenant: Tenant, request: pb.SaveStateRequest, release: Release
    ) -> pb.SavedState:
        states, run, label = self._states, tenant.run, request.label
        require(len(label) <= 200 and request.ByteSize() < 2**14, "label or metadata is too long")
        require(label or not request.with_optimizer, "a state with an optimizer needs a label")
        require(0 <= request.ttl_seconds < math.inf, "ttl_seconds must be at least 0")
        suffix = label_id(label, request.with_optimizer) if label else secrets.token_hex(8)
        await self._make_room(tenant)
        earlier = await in_thread(states.labelled, run, suffix) if label else []
        if earlier and not request.overwrite:
            raise Refusal(
                grpc.StatusCode.ALREADY_EXISTS, f"{label!r} has been saved. Set overwrite"
            )
        # Not the earlier one's folder, which stays until this one is whole.
        attempt = secrets.token_hex(2) + suffix
        version = PolicyVersion(run=run, step=tenant.steps, attempt=attempt)
        version.probe.CopyFrom(await tenant.compute(partial(make_probe, tenant.adapter, [])))
        kind = "checkpoints" if label else "weights"
        folder = await in_thread(states.new_folder, run, kind, tenant.steps, attempt)
        if label:
            now, ttl = time.time(), request.ttl_seconds
            note = {"label": label, "created": now, "expires": ttl and now + ttl}
            note["metadata"] = dict(request.metadata)
            start = partial(
                tenant.adapter.saver.start, folder, version, note, request.with_optimizer
            )
            await _checkpoint(tenant, start, lambda: None)
        else:
            await _publish(tenant, folder, version, release)
        for state in earlier:
            await in_thread(states.remove, state.name)
        await in_thread(states.thin_out, run)
        return await in_thread(states.get, f"{run}/{kind}/{folder.name}")

    async def _make_room(self, tenant: Tenant) -> None:
        """Checks the team's quota, and makes the run that holds the adapter's states."""
        usage = (await rpc.call(self._teams.GetUsage, GetUsageRequest(team=tenant.team))).usage
        if 0 < (limit := caller().team.max_bytes) <= usage.stored_bytes:
            reason = (
                f"there is no room: the team may store {limit:,} bytes. Delete a state or a run"
            )
            raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, reason)
        if not await in_thread(self._states.config, tenant.run):
            await in_thread(self._states.begin, tenant.run, tenant.config)
        parent, _, run_id = tenant.run.partition("/runs/")
        creation = CreateRunRequest(parent=parent, run_id=run_id, request_id=tenant.name)
        creation.directory, creation.states_only = tenant.config.output_dir, True
        await rpc.call(self._runs.CreateRun, creation)


async def _checkpoint(tenant: Tenant, start: Callable[[], None], release: Release) -> None:
    async with tenant.saving:
        await tenant.compute(start)
        release()
        await in_thread(tenant.adapter.saver.wait)


async def _publish(
    tenant: Tenant, folder: Path, version: PolicyVersion, release: Release
) -> PolicyVersion:
    policy = tenant.adapter.policy
    tensors = await tenant.compute(partial(policy.gather, exact=True))
    release()

    def write() -> PolicyVersion:
        with whole_or_absent(folder):
            for name in (digests := policy.write(folder, tensors)):
                object_store.push(folder / name)
                object_store.evict(folder / name)
            return policy.publish(folder, version, digests)

    return await in_thread(write)
