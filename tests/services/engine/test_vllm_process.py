from groupmesh.models.loading import pick_device, pick_dtype
from groupmesh_services.engine.vllm_process import serve_arguments
from tests.support.builders import make_config


def test_vllm_gets_the_trainers_precision_and_room_for_its_adapter(tiny):
    config = make_config(tiny(), dtype="auto", trainer__lora={"rank": 20})
    dtype = str(pick_dtype("auto", pick_device())).removeprefix("torch.")
    assert {f"--dtype={dtype}", "--max-lora-rank=32"} < set(serve_arguments(tiny(), config, False))
