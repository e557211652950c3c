"""RendezvousService: the keys and values through which a run's nodes find each other."""

from groupmesh.server.names import check_run
from groupmesh.server.statuses import Context, require
from groupmesh.v1 import training_pb2 as pb
from groupmesh.v1.training_pb2_grpc import RendezvousServiceServicer
from groupmesh_services.coordinator.state import State, handling

_KEY_CHARACTERS, _VALUE_BYTES = 1024, 2**20


class Rendezvous(RendezvousServiceServicer):
    def __init__(self, state: State) -> None:
        self._store = state.store

    async def GetValue(self, request: pb.GetValueRequest, context: Context) -> pb.GetValueResponse:
        async with handling(context):
            return pb.GetValueResponse(
                value=await self._store.value(check_run(request.run), request.key)
            )

    async def SetValue(self, request: pb.SetValueRequest, context: Context) -> pb.SetValueResponse:
        async with handling(context):
            run = check_run(request.run)
            fits = len(request.key) <= _KEY_CHARACTERS and len(request.value) <= _VALUE_BYTES
            require(fits, "a key may have 1,024 characters, and a value 1 MiB")
            expected = request.expected if request.HasField("expected") else None
            return pb.SetValueResponse(
                value=await self._store.swap(run, request.key, expected, request.value)
            )
