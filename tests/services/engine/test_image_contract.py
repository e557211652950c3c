"""What every engine does with images. GROUPMESH_TEST_VLLM adds vLLM."""

from types import SimpleNamespace

import pytest
import torch
from grpc import StatusCode
from grpc.aio import AioRpcError

from groupmesh import rpc
from groupmesh.server.statuses import Refusal
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh_services.engine.media import check_media
from tests.support.builders import make_config
from tests.support.engines import ENGINES, engine_process
from tests.support.vision import Gallery, make_vision_model


@pytest.fixture(scope="module", params=ENGINES, ids=lambda engine: engine["kind"])
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    model = make_vision_model(folder / "model", "idefics3", width=128)
    with engine_process(folder, make_config(model, engine=request.param)) as address:
        # With pictures vLLM is up to 0.005 off in float32. The wrong picture is off by over 1.
        tolerance = {"builtin": 1e-4, "vllm": 0.02}[request.param["kind"]]
        gallery = Gallery(model, folder / "teams/a/media")
        yield SimpleNamespace(address=address, gallery=gallery, tolerance=tolerance)


def request_for(gallery, text):
    context, uri = gallery.context(text), gallery.store.folder.as_uri()
    sampling = {"temperature": 1, "top_p": 1, "max_tokens": 1}
    return GenerateRequest(
        token_ids=context.token_ids, media=context.media, media_uri=uri, sampling=sampling
    )


async def sample(engine, request):
    async with rpc.connect(engine.address) as channel:
        return await GenerationServiceStub(channel).Generate(request).read()


async def test_logprobs_are_transformers_own_for_pictures_with_the_same_tokens(engine):
    gallery = engine.gallery
    one, other, wide = gallery.image(1), gallery.image(2), gallery.image(3, 140, 56)
    for text in (f"{one}{'x' * 70}", f"{other}{'x' * 70}", f"a{wide}b{one}c", "Only text"):
        result = await sample(engine, request := request_for(gallery, text))
        ids = [*request.token_ids, *result.token_ids]
        with torch.no_grad():
            expected = gallery.log_probs(ids, text, [len(ids) - 1])
        assert result.logprobs == pytest.approx(expected.tolist(), abs=engine.tolerance)


async def test_media_that_do_not_match_the_tokens_are_refused(engine):
    for field, value in [
        ("digest", "0" * 64),
        ("digest", "../x"),
        ("count", 4),
        ("count", 999),
        ("start", -1),
        ("start", 0),
    ]:
        request = request_for(engine.gallery, engine.gallery.image(1))
        setattr(request.media[0], field, value)
        with pytest.raises(AioRpcError) as caught:
            await sample(engine, request)
        assert caught.value.code() == StatusCode.INVALID_ARGUMENT, (field, value)


def test_a_team_can_name_only_its_own_pictures(engine):
    request = request_for(engine.gallery, engine.gallery.image(1))
    storage = engine.gallery.store.folder.parents[2]
    request.team = "teams/a"
    check_media(request, storage)
    request.team = "teams/b"
    with pytest.raises(Refusal, match="not the team's"):
        check_media(request, storage)
