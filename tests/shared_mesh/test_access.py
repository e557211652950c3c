import json

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from groupmesh import rpc
from groupmesh.errors import UserError
from groupmesh.server.statuses import to_error
from groupmesh.v1 import runs_pb2
from groupmesh.v1.generation_pb2 import GenerateManyResponse, GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.runs_pb2_grpc import RunServiceStub

RUN = "teams/red/runs/main"
AIMED_AT_RED = {
    "name": RUN,
    "run": RUN,
    "parent": "teams/red",
    "lease": {"run": RUN, "stage": 1, "seconds": 1},
    "policy": {"run": RUN},
}
# These act on nothing but the caller, or take an episode's key in place of a token.
NOT_ABOUT_A_TEAM = {"Identify", "RegisterWorker", "GetBaseModel"}


def methods_at(address, token):
    database = ProtoReflectionDescriptorDatabase(rpc.connect_blocking(address, token))
    pool = descriptor_pool.DescriptorPool(database)
    names = (name for name in database.get_services() if name.startswith("groupmesh."))
    return [method for name in names for method in pool.FindServiceByName(name).methods]


def code_of(address, token, method):
    is_many = method.name == "GenerateMany"
    fields = {
        key: value for key, value in AIMED_AT_RED.items() if key in method.input_type.fields_by_name
    }
    fields |= {"team": "teams/red"} if method.name in ("GetUsage", "CreateToken") else {}
    if method.containing_service.name == "AdapterService":
        keys = {"adapter", "prefix", *["name"] * (method.name == "CreateAdapter")}
        fields |= dict.fromkeys(keys & {*method.input_type.fields_by_name}, "teams/red/adapters/a")
        fields |= {"name": f"{RUN}/checkpoints/1-a"} if method.name == "DeleteState" else {}
    fields |= {"calls": [{"request": {"policy": {"run": RUN}}}]} if is_many else {}
    request = message_factory.GetMessageClass(method.input_type)(**fields).SerializeToString()
    channel = rpc.connect_blocking(address, token)
    try:
        replies = list(
            channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")(
                iter([request]), timeout=20
            )
        )
    except grpc.RpcError as error:
        return error.code()
    finally:
        channel.close()
    if is_many:
        return to_error(GenerateManyResponse.FromString(replies[0]).replies[0].failure).code()
    return StatusCode.OK


def test_every_rpc_refuses_no_token_a_revoked_one_and_another_teams(mesh, trained):
    made = mesh.command("admin", "teams", "token", "worker", "--team=red")
    mesh.command("admin", "teams", "revoke", made.stderr.split()[-1])
    servers = [(mesh.address_of(role), "admin") for role in ("coordinator", "gateway", "engine")]
    servers += [(mesh.shared_trainer, "admin")]
    servers += [(mesh.teams["red"][role], "red.worker") for role in ("agent_loop", "reward")]
    walked = set()
    for address, owner in servers:
        for method in methods_at(address, mesh.token(owner)):
            walked.add(method.name)
            for token in ("", "gmwrong", made.stdout.strip()):
                assert code_of(address, token, method) == StatusCode.UNAUTHENTICATED, method.name
            for token in map(mesh.token, ("blue.member", "blue.worker")):
                if method.name not in NOT_ABOUT_A_TEAM:
                    refusals = (StatusCode.PERMISSION_DENIED, StatusCode.UNAUTHENTICATED)
                    assert code_of(address, token, method) in refusals, method.name
    assert {"Generate", "Score", "Rollout", "Sync", "Sleep", "Chat", "UploadFile"} < walked


def test_a_worker_whose_token_is_refused_says_so(mesh):
    flags = "--team=red", f"--coordinator={mesh.address}", f"--gateway={mesh.gateway}"
    errors = mesh.command("blue.worker", "serve", "reward", *flags, code=2).stderr
    assert errors.endswith("GROUPMESH_TOKEN is refused: that belongs to another team\n")


def test_another_teams_weights_cannot_be_sampled_by_their_path(mesh, trained):
    stub = GenerationServiceStub(rpc.connect_blocking(mesh.gateway, mesh.token("blue.member")))
    request = GenerateRequest(
        token_ids=[5],
        sampling={"top_p": 1, "max_tokens": 1},
        policy=trained["blue"].policy,
        team="teams/red",
    )
    assert next(stub.Generate(request)).token_ids
    theirs = trained["red"].policy
    (mesh.folder / "storage/teams/blue/link").symlink_to(theirs.uri.removeprefix("file://"))
    for uri in (
        theirs.uri,
        theirs.uri.replace("teams/red", "teams/blue/../red"),
        f"file://{mesh.folder}/storage/teams/blue/link",
    ):
        request.policy.uri, request.policy.digest = uri, theirs.digest
        with pytest.raises(grpc.RpcError, match="not the team's"):
            next(stub.Generate(request))


@pytest.mark.parametrize("name", ["../red", "a/../../b", "{x}", "a\n", "a\nb", "."])
def test_odd_names_are_refused(mesh, name):
    stub = RunServiceStub(rpc.connect_blocking(mesh.address, mesh.token("blue.member")))
    for call in (
        lambda: stub.CreateRun(runs_pb2.CreateRunRequest(parent="teams/blue", run_id=name)),
        lambda: stub.ListRuns(runs_pb2.ListRunsRequest(parent=f"teams/{name}")),
        lambda: stub.UploadFile(
            iter([runs_pb2.UploadFileRequest(parent="teams/blue", folder=name, name="a")])
        ),
        lambda: stub.UploadFile(
            iter([runs_pb2.UploadFileRequest(parent="teams/blue", folder="a", name=name)])
        ),
    ):
        with pytest.raises(grpc.RpcError) as caught:
            call()
        assert caught.value.code() == StatusCode.INVALID_ARGUMENT


def test_a_spec_makes_no_shared_service_read_a_path_or_import_a_module(mesh, trained):
    client, red_rows = mesh.client("blue"), f"{trained['red'].directory}/dataset/train.jsonl"
    before = len(list(client.runs()))
    for change, reason in [
        ({"data": {"train": red_rows}}, "UploadFile gave"),
        ({"data": {"train": "../../red/runs/main/dataset/train.jsonl"}}, "UploadFile gave"),
        ({"data": {"train": "*/*.jsonl"}}, "UploadFile gave"),
        ({"data": {"train": {"dataset": "any"}}}, "UploadFile gave"),
        ({"model": str(mesh.folder)}, "does not serve"),
        ({"engine": {"kind": "mine:Engine"}}, "operator's"),
        ({"trainer": {"lora": None}, "engine": {"urls": ["http://a"]}}, "engine"),
        ({"rollout": {"prompts_per_step": 65536, "max_staleness": 2}}, "above 131,072"),
    ]:
        spec = json.dumps({"model": str(mesh.model), "data": {"train": "a/b.csv"}} | change)
        with pytest.raises(UserError, match=reason):
            client._call(
                client._runs.CreateRun,
                runs_pb2.CreateRunRequest(parent="teams/blue", config_json=spec),
            )
    with pytest.raises(UserError, match="only an admin"):
        client._call(
            client._runs.CreateRun,
            runs_pb2.CreateRunRequest(parent="teams/blue", directory=trained["red"].directory),
        )
    assert len(list(client.runs())) == before
