import pytest

from groupmesh.config import Config, load_config
from groupmesh.config.algorithm import PRESETS
from groupmesh.errors import UserError
from tests.support.builders import ROOT

MINIMAL = "model: org/name\noutput_dir: run\ndata:\n  train: rows.jsonl\n"


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=MINIMAL, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "config.yaml", overrides)

    return load


def test_paths_are_relative_to_the_file_and_hub_names_are_not_paths(load, tmp_path):
    config = load("reward=r.py", "data.eval=[a.csv, {dataset: org/set, split: test}]")
    assert (config.model, config.output_dir) == ("org/name", f"{tmp_path}/run")
    assert config.data.eval[0] == f"{tmp_path}/a.csv" and config.data.eval[1].dataset == "org/set"
    assert config.reward[0].function == (tmp_path / "r.py", "compute_score")
    (tmp_path / "mine").mkdir()
    assert load("model=mine").model == f"{tmp_path}/mine"


def test_values_mean_what_they_look_like(load, tmp_path):
    config = load("trainer.learning_rate=3e-4", "output_dir=1.50", "data.prompt_key=007")
    assert (config.trainer.learning_rate, config.data.prompt_key) == (3e-4, "007")
    assert config.output_dir == f"{tmp_path}/1.50"
    assert load("data.system_prompt=Note: use #1").data.system_prompt == "Note: use #1"
    assert load("chat_template={{ messages }}").chat_template == "{{ messages }}"
    assert load("trainer.lora=null").trainer.learning_rate == 1e-6
    assert (
        load("reward=[math, exact_match]", "reward.1={name: exact_match, weight: 2}")
        .reward[1]
        .weight
        == 2
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(load, encoding):
    assert load(text=MINIMAL.replace("\n", "\r\n") + "trainer:\r\n", encoding=encoding) == load()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("Model=x", "Model: unknown key. Did you mean 'model'"),
        ("trainer.lora.rnak=1", "trainer.lora.rnak: unknown key. Did you mean 'rank'"),
        ("trainer.steps=true", "trainer.steps: should be a number"),
        ("trainer.steps=many", "trainer.steps: should be a valid integer"),
        ("trainer=3", "trainer: should hold keys and values"),
        ("trainer.steps", "expected KEY=VALUE"),
        ("model.x=1", "model has no key 'x'"),
        ("rollout.group_size=1", "rollout.group_size: must be at least 2"),
        ("rollout.temperature=0", "rollout.temperature"),
        ("reward=maths", "Did you mean 'math'"),
        ("reward=regex", "reward.0.options.pattern: is required"),
        ("reward=[math,math]", "reward.1.label"),
        ("algorithm.loss=ppo", "algorithm.loss: unknown name 'ppo'.*cispo"),
        ("algorithm.preset=dap", "Did you mean 'dapo'"),
        ("algorithm.aggregation=mean", "seq-mean-token-sum"),
        ("algorithm.loss=gpg algorithm.clip_low=0.1", "algorithm.clip_low: would be ignored"),
        ("algorithm.advantage=rloo algorithm.norm_by_std=true", "norm_by_std: would be ignored"),
        ("algorithm.loss=gspo algorithm.aggregation=token-mean", "algorithm.aggregation"),
        ("algorithm.preset=gspo algorithm.loss=vanilla", "algorithm.loss: preset 'gspo' means"),
        ("algorithm.kl=k1", "algorithm.kl: would be ignored"),
        ("algorithm.scale=4", "algorithm.scale: would be ignored"),
        ("algorithm.dual_clip=1", "algorithm.dual_clip"),
        ("algorithm.rollout_weights={} algorithm.old_log_probs=sampler", "rollout_weights"),
        ("trainer.mini_batch_prompts=3", "must divide"),
        ("trainer.micro_batch_size=1 trainer.micro_batch_tokens=1", "trainer.micro_batch_size"),
        ("eval.every=1", "needs rows in data.eval"),
        ("eval.before_training=true", "eval.before_training: needs rows in data.eval"),
        ("rollout.take=first_done", "rollout.take: has no groups to choose among"),
        ("rollout.max_straggler_staleness=3", "would be ignored"),
    ],
)
def test_mistakes_name_their_key(load, overrides, message):
    with pytest.raises(UserError, match=message):
        load(*overrides.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "model: again", "line 5: 'model' is given twice"),
        (MINIMAL + "rollout:\n\tgroup_size: 2", "line 6.*not tabs"),
        ("", "expected keys and values"),
        ("model: x", "output_dir: is required"),
    ],
)
def test_bad_files(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text=text)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_sets_its_options_and_survives_being_stored(load, preset):
    teacher = ["teacher.model=big"] * (preset == "distill")
    config = load(f"algorithm.preset={preset}", "algorithm.kl_coef=0.5", *teacher)
    expected = PRESETS[preset] | {"kl_coef": 0.5}
    assert config.algorithm.model_dump(include=set(expected), exclude_unset=True) == expected
    assert Config.model_validate_json(config.model_dump_json()).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("algorithm.preset=distill", "teacher.model"),
        ("algorithm.preset=sft teacher.model=big", "teacher"),
        ("algorithm.preset=sft algorithm.max_redraws=1", "algorithm.max_redraws"),
        ("algorithm.critic.lam=0.9", "algorithm.critic"),
        ("algorithm.preset=ppo algorithm.norm_by_std=false", "algorithm.norm_by_std"),
        ("algorithm.preset=ppo teacher.model=big teacher.add_reward=false", "algorithm.critic"),
        ("algorithm.preset=grpo algorithm.score_centering={}", "algorithm.score_centering"),
    ],
)
def test_what_a_method_would_ignore_is_refused(load, overrides, key):
    with pytest.raises(UserError, match=f": {key}: "):
        load(*overrides.split())


def test_the_examples_load():
    examples = list(ROOT.glob("examples/*/config.yaml"))
    assert examples and all(load_config(path).trainer.steps for path in examples)
