"""AdapterService: keeps the tenants, and passes each its requests in their order."""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from grpc import StatusCode
from prometheus_client import Gauge

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.config.loading import validate
from groupmesh.config.sharing import needs_own_trainer
from groupmesh.errors import describe
from groupmesh.formats.object_store import pull_folder
from groupmesh.models.cuda import is_out_of_memory
from groupmesh.process import tracing
from groupmesh.server.access import caller
from groupmesh.server.links import refuse_links
from groupmesh.server.names import ID, check_run
from groupmesh.server.statuses import REFUSALS, Context, Refusal, as_status, require
from groupmesh.server.threads import in_thread
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1.adapters_pb2_grpc import AdapterServiceServicer
from groupmesh.v1.runs_pb2 import GetRunRequest
from groupmesh.v1.runs_pb2_grpc import RunServiceStub
from groupmesh.v1.teams_pb2 import ROLE_MEMBER
from groupmesh.v1.teams_pb2_grpc import TeamServiceStub
from groupmesh_trainer.shared.adapter import SharedAdapter
from groupmesh_trainer.shared.base import Base
from groupmesh_trainer.shared.device import Device
from groupmesh_trainer.shared.saving import Release, Saving
from groupmesh_trainer.shared.states import States, lora_of, run_of
from groupmesh_trainer.shared.tenant import Tenant

log = logging.getLogger(__name__)
_ADAPTERS = Gauge("groupmesh_trainer_adapters", "In the shared trainer's memory")
_DROP_SECONDS, _OFFLOAD_SECONDS = 1800, 20
_WAITING_BYTES = 2**28


class Adapters(AdapterServiceServicer):
    def __init__(self, base: Base, device: Device, coordinator: grpc.aio.Channel) -> None:
        self._base, self._device, self._states = base, device, States(base.storage)
        self._runs = RunServiceStub(coordinator)
        self._saving = Saving(self._states, self._runs, TeamServiceStub(coordinator))
        self._tenants: dict[str, Tenant] = {}
        self._creating: dict[str, asyncio.Task[Tenant]] = {}
        self._waiting_bytes: Counter[str] = Counter()

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_OFFLOAD_SECONDS / 4)
            await self.tidy(time.monotonic())

    async def tidy(self, now: float) -> None:
        """Moves idle adapters off a GPU, and drops those that nobody has kept."""
        _ADAPTERS.set(len(self._tenants))
        for name, tenant in list(self._tenants.items()):
            idle = 0 if tenant.requests.is_busy else now - tenant.used_at
            if min(idle, now - tenant.kept_at) > _DROP_SECONDS:
                self._tenants.pop(name, None)
            elif idle > _OFFLOAD_SECONDS and tenant.adapter.holds_a_gpu:
                await self._device.run(tenant.team, tenant.adapter.offload)

    async def GetBaseModel(
        self, request: pb.GetBaseModelRequest, context: Context
    ) -> pb.GetBaseModelResponse:
        return self._base.description

    async def CreateAdapter(
        self, request: pb.CreateAdapterRequest, context: Context
    ) -> pb.CreateAdapterResponse:
        async with _handling(context):
            name = self._checked(request.name, ID)
            if name not in self._tenants and name not in self._creating:
                self._creating[name] = task = asyncio.create_task(self._create(request))
                task.add_done_callback(lambda _: self._creating.pop(name))
            tenant = self._tenants.get(name) or await asyncio.shield(self._creating[name])
            return pb.CreateAdapterResponse(
                adapter=_described(tenant), weights=await tenant.some_weights()
            )

    async def KeepAdapters(
        self, request: pb.KeepAdaptersRequest, context: Context
    ) -> pb.KeepAdaptersResponse:
        async with _handling(context):
            prefix = self._checked(request.prefix, "[a-z0-9-]{0,63}")
            found = [tenant for name, tenant in self._tenants.items() if name.startswith(prefix)]
            for tenant in found:
                tenant.kept_at = time.monotonic()
                if request.drop:
                    del self._tenants[tenant.name]
            return pb.KeepAdaptersResponse(adapters=map(_described, found))

    async def Forward(self, request: pb.ForwardRequest, context: Context) -> Any:
        return await self._verb(request, context, lambda tenant, _: tenant.forward(request))

    async def ForwardBackward(self, request: pb.ForwardBackwardRequest, context: Context) -> Any:
        return await self._verb(
            request, context, lambda tenant, _: tenant.forward_backward(request)
        )

    async def OptimStep(self, request: pb.OptimStepRequest, context: Context) -> Any:
        return await self._verb(request, context, lambda tenant, _: tenant.optim_step(request))

    async def SaveState(self, request: pb.SaveStateRequest, context: Context) -> Any:
        return await self._verb(
            request, context, lambda t, release: self._saving.save(t, request, release)
        )

    async def ListStates(
        self, request: pb.ListStatesRequest, context: Context
    ) -> pb.ListStatesResponse:
        async with _handling(context):
            if request.name.count("/") == 3:
                states = await in_thread(self._states.labelled, check_run(request.name))
            else:
                run_of(request.name)
                states = [await in_thread(self._states.get, request.name)]
            return pb.ListStatesResponse(states=states)

    async def DeleteState(
        self, request: pb.DeleteStateRequest, context: Context
    ) -> pb.DeleteStateResponse:
        async with _handling(context):
            run_of(request.name)
            state = await in_thread(self._states.get, request.name)
            require(state.label, "only a state with a label is deleted here")
            await in_thread(self._states.remove, request.name)
            return pb.DeleteStateResponse()

    async def _verb(
        self, request: Any, context: Context, work: Callable[[Tenant, Release], Awaitable[Any]]
    ) -> Any:
        verb, traceparent = (
            type(request).__name__.removesuffix("Request"),
            rpc.incoming_traceparent(context),
        )

        async def traced(release: Release) -> Any:
            with tracing.span(verb, traceparent, {"groupmesh.run": tenant.run}):
                return await work(tenant, release)

        async with _handling(context):
            tenant, number = await self._tenant(request.adapter), request.sequence
            is_early = number != tenant.requests.next and not tenant.requests.knows(number)
            size = request.ByteSize() * is_early
            if size and self._waiting_bytes[tenant.team] + size > _WAITING_BYTES:
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, "the team has too much waiting")
            task = tenant.requests.submit(number, traced)
            self._waiting_bytes[tenant.team] += size
            task.add_done_callback(lambda _: self._waiting_bytes.subtract({tenant.team: size}))
            response = await asyncio.shield(task)
            require(
                type(response).__name__ == f"{verb}Response", f"request {number} was another verb"
            )
            return response

    def _checked(self, name: str, form: str) -> str:
        is_sound = re.fullmatch(f"teams/{ID}/adapters/{form}", name)
        require(is_sound, f"{name!r:.200} is not teams/{{team}}/adapters/{{adapter}}")
        if (team := (who := caller()).team).name:
            self._device.weights[team.name] = team.weight
        return who.check(name)

    async def _tenant(self, name: str) -> Tenant:
        if tenant := self._tenants.get(self._checked(name, ID)):
            require(not tenant.has_loop or caller().role != ROLE_MEMBER, "that adapter is a run's")
            return tenant
        states = await in_thread(self._states.labelled, name.replace("/adapters/", "/runs/"))
        last = next((state for state in reversed(states) if state.has_optimizer), None)
        saved = (
            f"Its last saved state is {last.label!r}, {last.name}"
            if last
            else "It has no saved state"
        )
        raise Refusal(
            StatusCode.NOT_FOUND,
            f"the trainer does not have {name}: it was dropped, or the trainer restarted. {saved}",
        )

    async def _create(self, request: pb.CreateAdapterRequest) -> Tenant:
        team, states = request.name.partition("/adapters/")[0], self._states
        run = request.run or request.name.replace("/adapters/", "/runs/")
        for name in [name for name, old in self._tenants.items() if request.run == old.run]:
            require(caller().role != ROLE_MEMBER, "only a trainer host may name a run")
            del self._tenants[caller().check(name)]
        held = sum(name.startswith(f"{team}/") for name in {*self._tenants, *self._creating})
        if held > (most := 2 * caller().team.max_runs or held):
            reason = f"the team has its {most} adapters. Drop one, or close a session"
            raise Refusal(StatusCode.FAILED_PRECONDITION, reason)
        checkpoint, lora = None, request.lora
        if request.state:
            run_of(request.state)
            state = await in_thread(states.get, request.state)
            require(
                state.has_optimizer or not request.with_optimizer, "that state has no optimizer"
            )
            checkpoint, lora = await in_thread(states.checkpoint, request.state), state.lora
        config = await (self._of_run(run, team) if request.run else self._of_client(run, lora))
        tenant = Tenant(request.name, run, bool(request.run), config, self._base, self._device)
        tenant.adapter = await tenant.compute(partial(SharedAdapter, config, self._base))
        if checkpoint:
            await in_thread(lambda: list(map(checkpoint.fetch, checkpoint.files)))
            await tenant.compute(
                partial(tenant.adapter.saver.restore, checkpoint, request.with_optimizer)
            )
            tenant.steps = checkpoint.step
        self._tenants[request.name] = tenant
        return tenant

    async def _of_run(self, run: str, team: str) -> Config:
        """The config is the coordinator's, since the team's code can write to the run's folder."""
        require(caller().role != ROLE_MEMBER, "only a trainer host may name a run")
        require(check_run(run).startswith(f"{team}/"), "the run is another team's")
        found = (await rpc.call(self._runs.GetRun, GetRunRequest(name=run))).run
        directory = self._states.directory(run)
        config = Config.model_validate_json(found.config_json)
        config.output_dir = str(directory.root)
        key = needs_own_trainer(config, self._base.description)
        require(not key, f"{key}: the run needs a trainer of its own")
        await in_thread(refuse_links, directory.start)
        await in_thread(pull_folder, directory.start)
        return config

    async def _of_client(self, run: str, lora: pb.LoraSettings) -> Config:
        base = self._base.description
        require(0 < lora.rank <= base.max_rank, f"rank must be from 1 to {base.max_rank}")
        require(len(lora.targets) <= 256, "there are too many targets")
        if await in_thread(self._states.config, run):
            raise Refusal(StatusCode.ALREADY_EXISTS, f"{run} exists. Take another id")
        directory = self._states.directory(run)
        shape = {
            "rank": lora.rank,
            "alpha": lora.alpha or 32,
            "targets": list(lora.targets) or None,
        }
        settings = {
            "model": base.model,
            "dtype": base.dtype,
            "seed": lora.seed,
            "trainer": {"lora": shape},
        }
        places = {"output_dir": str(directory.root), "data": {"train": str(directory.train_rows)}}
        return validate(Config, settings | places, "lora", Path("/"))


def _described(tenant: Tenant) -> pb.Adapter:
    return pb.Adapter(name=tenant.name, lora=lora_of(tenant.config))


@asynccontextmanager
async def _handling(context: Context) -> AsyncIterator[None]:
    """Whatever one adapter's work raises is its caller's alone."""
    async with as_status(context):
        try:
            yield
        except REFUSALS:
            raise
        except Exception as error:
            log.warning("a request failed", exc_info=True)
            reason = "the trainer ran out of memory" if is_out_of_memory(error) else describe(error)
            raise Refusal(StatusCode.FAILED_PRECONDITION, reason) from error
