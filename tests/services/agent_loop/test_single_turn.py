import pytest
from grpc.aio import AioRpcError

from groupmesh import rpc
from groupmesh.models.chat import ChatFormat
from groupmesh.v1 import types_pb2 as pb
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh.v1.rollout_pb2 import RolloutRequest
from groupmesh.v1.rollout_pb2_grpc import RolloutServiceStub
from groupmesh_services.agent_loop.servicer import Rollouts
from groupmesh_services.agent_loop.single_turn import SingleTurn
from groupmesh_services.run_cache import RunCache
from groupmesh_trainer.episodes import to_episodes
from tests.support.builders import make_config
from tests.support.engines import ScriptedEngine
from tests.support.models import EOS, TURN_END, VOCABULARY

SAMPLING = pb.Sampling(temperature=0.7, top_p=0.9, max_tokens=9)


@pytest.fixture
def roll_out(tiny, serve, tmp_path):
    async def run(engine, text="hi"):
        gateway = GenerationServiceStub((await serve(engine))[1])

        async def build(_):
            return SingleTurn(ChatFormat(tiny()), 20, gateway)

        (tmp_path / "config.json").write_text("{}")
        _, channel = await serve(Rollouts(RunCache(build, tmp_path / "config.json", None)))
        prompt = pb.Prompt(messages=[{"role": "user", "content": text}], ground_truth_json='"Z"')
        request = RolloutRequest(prompt=prompt, sampling=SAMPLING, seeds=[11, 12])
        return [
            r.trajectory for r in await rpc.collect(RolloutServiceStub(channel).Rollout, request)
        ]

    return run


async def test_sampled_ids_reach_the_trainer_as_they_were_sampled(tiny, roll_out):
    tokenizer = ChatFormat(tiny()).tokenizer
    sampled = [*tokenizer.convert_tokens_to_ids(["a", "b"]), VOCABULARY - 1, EOS]
    assert len(tokenizer.encode("ab", add_special_tokens=False)) == 1
    trajectories = await roll_out(ScriptedEngine(sampled))
    for trajectory in trajectories:
        assert trajectory.response == "ab"
        trajectory.reward.value = 1
    episode, _ = to_episodes([pb.Group(trajectories=trajectories)], make_config())
    assert episode.branches[0].tokens == tuple(sampled)
    assert episode.branches[0].sampled == (0, 1, 2, 3)
    assert episode.sampler_log_probs == (0, -1, -2, -3)


async def test_every_setting_is_sent_and_the_answer_is_not(tiny, roll_out):
    await roll_out(engine := ScriptedEngine())
    assert sorted(request.seed for request in engine.requests) == [11, 12]
    assert len({request.session for request in engine.requests}) == 1
    request = engine.requests[0]
    assert request.sampling == SAMPLING and request.stop_token_ids == [EOS, TURN_END]
    assert ChatFormat(tiny()).tokenizer.decode(list(request.token_ids)) == "<s>u:hi<|end|>a:"


async def test_an_overlong_prompt_is_refused_and_not_cut(roll_out):
    with pytest.raises(AioRpcError, match="prompt_length is 20"):
        await roll_out(ScriptedEngine(), "x" * 30)
