from types import SimpleNamespace

import pytest

from groupmesh.engines import Engine
from groupmesh.models.files import model_limits
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.types_pb2 import FINISH_REASON_STOP, WEIGHTS_KIND_LORA, PolicyVersion
from groupmesh_services.engine.servicer import EngineServicer
from tests.support.builders import make_config


class Coarse(Engine):
    async def load(self, policy, folder):
        pass

    async def generate(self, request):
        yield GenerateResponse(token_ids=[5], logprobs=[-1.1], finish_reason=FINISH_REASON_STOP)


@pytest.mark.parametrize(
    ("dtype", "is_shared", "passes"),
    [
        ("bfloat16", True, True),
        ("auto", True, True),
        ("float32", True, False),
        ("auto", False, False),
    ],
)
async def test_a_shared_engine_allows_for_its_own_rounding(
    tiny, tmp_path, dtype, is_shared, passes
):
    (tmp_path / "adapter_model.safetensors").touch()
    probe = {"token_ids": [5], "lengths": [1], "logprobs": [-1], "tolerance": 0.005}
    policy = PolicyVersion(uri=tmp_path.as_uri(), kind=WEIGHTS_KIND_LORA, probe=probe)
    config, storage = make_config(tiny(), dtype=dtype), tmp_path if is_shared else None
    servicer = EngineServicer(Coarse(tiny()), config, model_limits(tiny()), storage)
    request = GenerateRequest(token_ids=[5], policy=policy, sampling={"top_p": 1, "max_tokens": 1})
    said = []

    async def say(*what):
        said.append(str(what))

    await servicer.Generate(
        request, SimpleNamespace(write=say, abort=say, invocation_metadata=tuple)
    )
    assert ("FINISH_REASON_STOP" if passes else "does not have the weights") in said[0]
