import asyncio

import pytest
import torch
from grpc import StatusCode
from grpc.aio import AioRpcError

from groupmesh import rpc
from groupmesh.config.schema import Engine as EngineSettings
from groupmesh.models.loading import load_model
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh_services.engine.servicer import Engine
from tests.support.models import VOCABULARY

SAMPLING = {"temperature": 1, "top_p": 1, "max_tokens": 5}


@pytest.fixture
async def generate(tiny, serve):
    engine = Engine(load_model(tiny(), torch.float32, torch.device("cpu")), EngineSettings())
    running = asyncio.create_task(asyncio.to_thread(engine.scheduler.run))
    stub = GenerationServiceStub((await serve(engine))[1])
    defaults = {"token_ids": [5], "sampling": SAMPLING}
    yield lambda **fields: rpc.collect(stub.Generate, GenerateRequest(**defaults | fields))
    engine.scheduler.stop()
    await running


async def test_chunks_add_up_and_ids_beyond_the_tokenizer_are_accepted(generate):
    (whole,) = await generate(token_ids=[VOCABULARY - 1])
    chunks = await generate(token_ids=[VOCABULARY - 1], chunk_tokens=2)
    assert [len(chunk.token_ids) for chunk in chunks] == [2, 2, 1]
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids


async def test_bad_requests_are_refused(generate):
    for fields, reason in [
        ({"token_ids": []}, "empty"),
        ({"token_ids": [5] * 256}, "context is 256"),
        ({"token_ids": [VOCABULARY]}, "token ids"),
        ({"token_ids": [-1]}, "token ids"),
        ({"sampling": SAMPLING | {"temperature": float("nan")}}, "temperature"),
        ({"sampling": None}, "top_p"),
        ({"policy": {"base_revision": "abc"}}, "base model"),
    ]:
        with pytest.raises(AioRpcError, match=reason) as caught:
            await generate(**fields)
        assert caught.value.code() == StatusCode.INVALID_ARGUMENT
