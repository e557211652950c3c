"""The engine and the trainer compute what transformers computes for each sample alone."""

import grpc
import pytest
import torch
import transformers
from packaging.version import Version
from transformers import Idefics3ImageProcessorPil, Idefics3Processor

from groupmesh.v1 import types_pb2 as pb
from groupmesh.vision.encoder import VisionEncoder, positions
from groupmesh.vision.patches import visual_inputs_in, with_patches
from groupmesh_services.engine.builtin.tuned import TunedRunner
from groupmesh_trainer.data.sample import Branch, Sample
from tests.support.builders import trajectory
from tests.support.gradients import make_learner
from tests.support.schedulers import Driver
from tests.support.vision import Gallery, family_setting, noise

KINDS = ("qwen2_vl", "qwen2_5_vl", "idefics3", "sliding", "llava")
# Before, transformers put the text after a long video at positions that its frames have too.
COMPARES_VIDEO = Version(transformers.__version__) >= Version("5.27")


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def gallery(tiny_vision, kind, tmp_path):
    return Gallery(tiny_vision(kind), tmp_path / "media")


def prompts(gallery):
    one, other, wide = gallery.image(1), gallery.image(2), gallery.image(3, 140, 56)
    texts = [f"{one}What?", f"{other}What?", f"A {wide} b {one}{one} c", "Only text"]
    if COMPARES_VIDEO and "video" in gallery.family.placeholders:
        texts += [f"See {gallery.video(4)} then {other}.", f"{gallery.video(9, 12)}?"]
    return texts


def driver_of(gallery):
    driver = Driver(gallery.folder, family=gallery.family)

    def submit(text, tokens=6, **fields):
        context = gallery.context(text)
        uri = gallery.store.folder.as_uri()
        return driver.submit(
            context.token_ids, tokens, media=context.media, media_uri=uri, **fields
        )

    return driver, submit


def learner_of(gallery, **dotted):
    output = str(gallery.store.folder.parent)
    return make_learner(
        gallery.folder, output_dir=output, vision__family=family_setting(gallery.folder), **dotted
    )


def text_tokens(gallery, result):
    """transformers would take a placeholder that was sampled for a picture's."""
    ids = gallery.chat.tokenizer.convert_tokens_to_ids([*gallery.family.placeholders.values()])
    tokens = list(result.token_ids)
    return tokens[: min((tokens.index(i) for i in ids if i in tokens), default=None)]


def groups_of(gallery):
    groups = []
    for slot, text in enumerate(prompts(gallery)):
        context, episodes = gallery.context(text), []
        for number in range(3):
            episodes.append(trajectory(context.token_ids, [7 + number, 9, 11], reward=number))
            episodes[-1].sequences[0].segments[0].media.extend(context.media)
        groups.append(pb.Group(slot=slot, trajectories=episodes))
    return groups[:4]


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl"])
@torch.no_grad()
def test_positions_are_those_of_transformers(gallery):
    tower = VisionEncoder(gallery.plain, gallery.family)
    for text in prompts(gallery):
        tokens = with_patches(*(context := gallery.context(text)))
        seen = {
            picture: tower.encode(picture, gallery.store) for picture in visual_inputs_in(tokens)
        }
        theirs, _ = gallery.plain.model.get_rope_index(**gallery.inputs(context.token_ids, text))
        assert positions(tokens, seen, 3).tolist() == theirs[:, 0].tolist()


@pytest.mark.parametrize("kind", ["idefics3"])
@pytest.mark.parametrize("size", [(56, 56), (140, 56), (20, 90), (33, 32), (9, 700)])
def test_smolvlms_tokens_are_those_of_its_processor(gallery, size):
    images = Idefics3ImageProcessorPil.from_pretrained(gallery.folder)
    processor = Idefics3Processor(images, gallery.chat.tokenizer, image_seq_len=4)
    text = "<s>u:a<image>b<|end|>a:"
    theirs = processor(text=text, images=[noise(0, *size)], add_special_tokens=False)
    assert gallery.context(f"a{gallery.image(0, *size)}b").token_ids == theirs["input_ids"][0]


@torch.no_grad()
def test_a_mixed_batch_is_sampled_as_each_row_would_be_alone(gallery, kind):
    driver, submit = driver_of(gallery)
    assert isinstance(driver.scheduler.runner, TunedRunner) == (kind != "sliding")
    asked = []
    for seed, text in enumerate(prompts(gallery) * 2):
        asked.append((text, submit(text, 4 + seed, seed=seed)))
        driver.advance(seed % 2)
    driver.advance()
    for text, (result,) in asked:
        prompt, tokens = gallery.context(text).token_ids, text_tokens(gallery, result)
        places = range(len(prompt), len(prompt) + len(tokens))
        expected = gallery.log_probs(prompt + tokens, text, places)
        assert result.logprobs[: len(tokens)] == pytest.approx(expected.tolist(), abs=1e-4)
    pictures = {media.digest for text, _ in asked for media in gallery.context(text).media}
    assert driver.scheduler.vision.encoder.encodings == len(pictures)


@pytest.mark.parametrize("kind", ["qwen2_vl"])
def test_the_prefix_cache_tells_pictures_with_the_same_tokens_apart(gallery):
    driver, submit = driver_of(gallery)
    results = []
    for seed in (1, 2, 1):
        results.append(submit(f"{gallery.image(seed)}{'x' * 40}", temperature=0))
        driver.advance()
    first, other, again = (result[0] for result in results)
    assert (first.cached_tokens, other.cached_tokens, again.cached_tokens) == (0, 0, 48)
    assert again.logprobs == pytest.approx(first.logprobs, abs=1e-5)
    assert other.logprobs != pytest.approx(first.logprobs, abs=1e-3)


@pytest.mark.parametrize("kind", ["qwen2_vl"])
def test_a_bad_picture_fails_only_its_own_request(gallery):
    driver, submit = driver_of(gallery)
    context, uri = gallery.context(gallery.image(1)), gallery.store.folder.as_uri()
    good, bad = submit(gallery.image(1)), []
    for change in ({"digest": "0" * 64}, {"count": 3}, {"video": True}):
        media = pb.Media()
        media.CopyFrom(context.media[0])
        media.MergeFrom(pb.Media(**change))
        bad.append(driver.submit(context.token_ids, 3, media=[media], media_uri=uri))
    driver.advance()
    assert len(good[0].token_ids) == 6
    assert [refusal.code for (refusal,) in bad] == [grpc.StatusCode.INVALID_ARGUMENT] * 3


def test_a_packed_update_has_the_logprobs_and_gradient_of_single_samples(gallery, kind):
    """With a picture that comes in a later turn."""
    learner = learner_of(gallery, trainer__lora=None, vision__train_tower=True)
    later = gallery.image(8, 84, 84)
    turn = gallery.chat.context_after([{"role": "user", "content": f"{later}!"}], closed=False)
    branches, expected = [], []
    for text in prompts(gallery):
        context = gallery.context(text)
        prompt, start = with_patches(*context), len(context.token_ids)
        branches.append(Branch(prompt, (7, 8, 9), (0, 1, 2)))
        places = range(start, start + 3)
        expected.append(gallery.log_probs([*context.token_ids, 7, 8, 9], text, places))
        last = 1 + len(turn.token_ids)
        branches.append(Branch(prompt, (7, *with_patches(*turn), 5, 6), (0, last, last + 1)))
        ids = [*context.token_ids, 7, *turn.token_ids, 5, 6]
        expected.append(gallery.log_probs(ids, text + later, [start, len(ids) - 2, len(ids) - 1]))
    ours = learner.policy.log_probs([Sample(tuple(branches))])[0]
    torch.testing.assert_close(ours, torch.cat(expected), atol=1e-4, rtol=0)
    ours.sum().backward()
    torch.cat(expected).sum().backward()
    for name, parameter in gallery.plain.named_parameters():
        theirs = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(
            learner.policy.parameters[name].grad, theirs, atol=2e-3, rtol=1e-3
        )


@pytest.mark.parametrize("kind", ["qwen2_vl", "llava"])
@pytest.mark.parametrize("train_tower", [False, True])
@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all weights"])
def test_the_engine_follows_the_trainer_whatever_is_trained(
    gallery, kind, lora, train_tower, tmp_path
):
    settings = {"trainer__lora": lora, "vision__train_tower": train_tower}
    learner = learner_of(gallery, trainer__learning_rate=0.02, **settings)
    names = learner.policy.parameters
    assert any("visual" in name or "vision" in name for name in names) == train_tower
    driver, submit = driver_of(gallery)
    text = prompts(gallery)[0]
    for step in (1, 2):
        learner.learn(
            [
                pb.Group(slot=g.slot + 4 * (step - 1), trajectories=g.trajectories)
                for g in groups_of(gallery)
            ]
        )
        # Under another run's name each time, so that the first adapter stays beside the second.
        policy = learner.publish(tmp_path / str(step), pb.PolicyVersion(run=str(step), step=step))
        results = submit(text, policy=policy)
        driver.advance()
        branch = Branch(with_patches(*gallery.context(text)), tuple(results[0].token_ids), (0, 5))
        with torch.no_grad():
            ours = learner.policy.log_probs([Sample((branch,))])[0]
        assert results[0].logprobs[::5] == pytest.approx(ours.tolist(), abs=2e-4)
    assert driver.scheduler.vision.encoder.encodings == 1 + train_tower
    if not train_tower:
        assert learner.policy.current.vision.encoder.encodings == 3
