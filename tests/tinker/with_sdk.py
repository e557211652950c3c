"""Uses the real SDK: `with_sdk.py CASE MODEL`. It asks its parent for each crash, and waits."""

import json
import sys

import numpy as np
import pytest
import tinker
from tinker import types

MODEL = sys.argv[2]
ADAM = types.AdamParams(learning_rate=0.01)


def datum(ids, **columns):
    inputs = {"target_tokens": ids[1:], **(columns or {"weights": [1.0] * (len(ids) - 1)})}
    return types.Datum(model_input=types.ModelInput.from_ints(ids[:-1]), loss_fn_inputs=inputs)


DATA = [datum([5, 6, 7, 8, 9]), datum([5, 6, 20, 21])]


def train(client, data=DATA):
    future, step = client.forward_backward(data, "cross_entropy"), client.optim_step(ADAM)
    step.result()
    return future.result().metrics["loss:sum"]


def loss(client):
    return client.forward(DATA, "cross_entropy").result().metrics["loss:sum"]


def ask_for(crash):
    print(crash, flush=True)
    input()


def verbs(service):
    client = service.create_lora_training_client(MODEL, rank=4, seed=0).result()
    losses = [train(client) for _ in range(4)]
    assert losses[-1] < 0.8 * losses[0]
    # More than one chunk.
    many = client.forward(DATA * 600, "cross_entropy").result()
    assert len(many.loss_fn_outputs) == 1200
    assert many.metrics["loss:sum"] == pytest.approx(600 * loss(client), rel=1e-4)

    sampler, prompt = (
        client.save_weights_and_get_sampling_client().result(),
        types.ModelInput.from_ints([5, 6]),
    )
    found = sampler.sample(prompt, 3, types.SamplingParams(max_tokens=6, seed=1)).result().sequences
    assert len({tuple(sequence.tokens) for sequence in found}) > 1
    for sequence in found:
        ids = [5, 6, *sequence.tokens]
        (ours,) = client.forward([datum(ids)], "cross_entropy").result().loss_fn_outputs
        np.testing.assert_allclose(ours["logprobs"].data[1:], sequence.logprobs, atol=1e-3)
        scored = sampler.compute_logprobs(types.ModelInput.from_ints(ids)).result()
        assert scored[0] is None
        np.testing.assert_allclose(scored[1:], ours["logprobs"].data, atol=1e-3)
    greedy = sampler.sample(prompt, 1, types.SamplingParams(max_tokens=9, temperature=0)).result()
    tokens = greedy.sequences[0].tokens
    for stop in ([tokens[1]], client.get_tokenizer().decode(tokens[:2])):
        cut = sampler.sample(
            prompt, 1, types.SamplingParams(max_tokens=9, temperature=0, stop=stop)
        )
        assert (cut.result().sequences[0].tokens, cut.result().sequences[0].stop_reason) == (
            tokens[:2],
            "stop",
        )

    path, before = client.save_state("four").result().path, loss(client)
    twin = service.create_training_client_from_state_with_optimizer(path).result()
    train(client)
    twin.forward_backward_custom(DATA, lambda _, found: (-sum(p.sum() for p in found), {})).result()
    twin.optim_step(ADAM).result()
    assert loss(twin) == pytest.approx(loss(client), rel=1e-4) and loss(twin) < before

    rest, named = (
        service.create_rest_client(),
        client.save_weights_for_sampler("five").result().path,
    )
    service.create_sampling_client(named).result().sample(
        prompt, 1, types.SamplingParams(max_tokens=1)
    ).result()
    assert [c.tinker_path for c in rest.list_checkpoints(client.model_id).result().checkpoints] == [
        path,
        named,
    ]
    rest.delete_checkpoint_from_tinker_path(named).result()
    assert rest.get_training_run(client.model_id).result().last_sampler_checkpoint is None
    print(json.dumps({"run": client.model_id}))


def refusals(service):
    with pytest.raises(Exception, match="this mesh trains"):
        service.create_lora_training_client("other/model").result()
    client = service.create_lora_training_client(MODEL, rank=4).result()
    before, image = loss(client), types.ImageChunk(data=b"x", format="png", expected_tokens=2)
    pictured = types.Datum(types.ModelInput(chunks=[image]), {"target_tokens": [1, 2]})
    for data, name, reason in ((DATA, "gspo", "gspo"), ([pictured], "cross_entropy", "images")):
        client.forward_backward(DATA, "cross_entropy")
        failing, step = client.forward_backward(data, name), client.optim_step(ADAM)
        with pytest.raises(Exception, match=reason):
            failing.result()
        with pytest.raises(Exception, match="discarded"):
            step.result()
    with pytest.raises(Exception, match="save_weights_external is not supported"):
        client.save_weights_external("x").result()
    with pytest.raises(Exception, match="topk_prompt_logprobs: is not supported"):
        sampler = service.create_sampling_client(base_model=MODEL).result()
        sampler.sample(DATA[0].model_input, 1, types.SamplingParams(max_tokens=1), True, 3).result()
    assert loss(client) == before == pytest.approx(train(client))


def crashes(service):
    client = service.create_lora_training_client(MODEL, rank=4).result()
    train(client)
    ask_for("groupmesh_services.tinker")
    train(client)
    path, saved = client.save_state("two").result().path, loss(client)
    sampler = client.save_weights_and_get_sampling_client().result()
    train(client)
    ask_for("groupmesh_trainer.shared")
    with pytest.raises(Exception, match=f"last saved state is {path}"):
        train(client)
    assert loss(service.create_training_client_from_state_with_optimizer(path).result()) == saved
    assert sampler.sample(DATA[0].model_input, 1, types.SamplingParams(max_tokens=2)).result()


with tinker.ServiceClient() as service_client:
    globals()[sys.argv[1]](service_client)
