"""A verl script becomes a config that loads, and each of its keys is accounted for."""

import re

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from groupmesh.config import load_config
from groupmesh.errors import UserError
from groupmesh.verl.importing.overrides import parse_value
from groupmesh.verl.importing.report import import_script
from tests.support.builders import write_lines
from tests.support.commands import groupmesh

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
SCRIPT = r"""#!/usr/bin/env bash
set -xeuo pipefail
export WANDB_MODE=offline  # it's a test
ROOT=${ROOT:-"$(pwd)"}
length=$((256 * 4))
files="['$ROOT/a.jsonl', '$ROOT/b.jsonl']"
ACTOR=(
  actor_rollout_ref.actor.optim.lr=3e-6
  actor_rollout_ref.actor.optim.lr_warmup_steps_ratio=0.5
  actor_rollout_ref.actor.ppo_mini_batch_size=2
  # actor_rollout_ref.actor.ppo_epochs=9
  actor_rollout_ref.actor.clip_ratio_high=0.28
  actor_rollout_ref.actor.use_kl_loss=True
  actor_rollout_ref.actor.kl_loss_type=mse
  actor_rollout_ref.actor.use_dynamic_bsz=true
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu=$((length * 3))
  actor_rollout_ref.actor.fsdp_config.param_offload=True
)
ray job submit --no-wait -- env A=1 python3 -m verl.trainer.main_ppo \
  algorithm.adv_estimator=rloo_vectorized \
  +algorithm.filter_groups='{enable:true,max_num_gen_batches:4}' \
  algorithm.rollout_correction.rollout_is=sequence \
  data.train_files="$files" \
  data.val_files=b.jsonl \
  data.train_batch_size=4 \
  data.max_response_length=$length \
  data.filter_overlong_prompts=True \
  actor_rollout_ref.model.path=org/model \
  actor_rollout_ref.model.lora_rank=8 \
  actor_rollout_ref.model.use_remove_padding=True \
  "${ACTOR[@]}" \
  actor_rollout_ref.rollout.n=5 \
  actor_rollout_ref.rollout.top_k=-1 \
  actor_rollout_ref.rollout.val_kwargs.top_k=20 \
  actor_rollout_ref.rollout.multi_turn.tool_config_path=tools.yaml \
  actor_rollout_ref.rollout.multi_turn.max_user_turns=2 \
  reward.custom_reward_function.path=score.py \
  +custom_reward_function.reward_kwargs.mark="'1e3'" \
  +reward_model.reward_kwargs.overlong_buffer_cfg.enable=True \
  ++reward_model.reward_kwargs.overlong_buffer_cfg.len=256 \
  trainer.logger=['console','wandb'] \
  trainer.project_name=1.50 \
  trainer.experiment_name='n${actor_rollout_ref.rollout.n}' \
  trainer.n_gpus_per_node=2 \
  trainer.test_freq=5 \
  trainer.total_epochs=3 "$@" 2>&1 | tee log.txt
"""
BASE = "actor_rollout_ref.model.path=m data.train_files=a.jsonl trainer.total_training_steps=500"


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jsonl", "b.jsonl"):
        write_lines(tmp_path / name, [{"prompt": "?"}] * 5)

    def convert(script, *arguments, encoding="utf-8", newline="\n"):
        (tmp_path / "run.sh").write_text(script, encoding, newline=newline)
        imported = import_script(tmp_path / "run.sh", arguments)
        (tmp_path / "config.yaml").write_text(imported.config)
        return load_config(tmp_path / "config.yaml"), imported

    return convert


def verdicts(imported):
    return {o.key: f"{o.verdict}: {o.reason}" for o in imported.overrides}


def test_a_script_becomes_the_config_that_trains_alike(convert, tmp_path):
    config, imported = convert(SCRIPT, "trainer.test_freq=2")
    assert config.data.train == [str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl")]
    assert (config.model, config.output_dir) == ("org/model", str(tmp_path / "runs/1.50/n5"))
    assert config.algorithm.model_dump(exclude_unset=True) == {
        "advantage": "rloo",
        "clip_high": 0.28,
        "kl_coef": 0.001,
        "kl": "mse",
        "max_redraws": 3,
        "overlong_share": 0.25,
        "rollout_weights": {"level": "sequence"},
    }
    assert config.trainer.model_dump(exclude_unset=True) == {
        "steps": 6,
        "warmup_steps": 3,
        "learning_rate": 3e-6,
        "weight_decay": 0.01,
        "gradient_checkpointing": True,
        "lora": {"rank": 8, "alpha": 16},
        "mini_batch_prompts": 2,
        "micro_batch_tokens": 3072,
        "processes": 2,
        "shard": True,
    }
    rollout, (term,), (tracker,) = config.rollout, config.reward, config.trackers
    assert (rollout.prompts_per_step, rollout.group_size, rollout.response_length) == (4, 5, 1024)
    assert (rollout.max_turns, config.tool_calls.max_output, config.eval.every) == (3, 256, 2)
    assert (term.name, term.options) == (f"{tmp_path}/score.py:compute_score", {"mark": "1e3"})
    assert tracker.options == {"project": "1.50", "name": "n5"}
    assert [(o.key, o.where) for o in imported.overrides if o.verdict == "unsupported"] == [
        ("actor_rollout_ref.rollout.val_kwargs.top_k", "line 34"),
    ]
    assert imported.report()[-1] == "33 mapped, 3 unnecessary, 1 unsupported"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_script_saved_elsewhere_reads_the_same(convert, encoding, newline):
    assert convert(SCRIPT, encoding=encoding, newline=newline) == convert(SCRIPT)


def test_keys_that_are_left_out_have_verls_defaults(convert):
    config, imported = convert(f"python main.py {BASE}")
    assert config.trainer.lora is None and config.trainer.mini_batch_prompts == 256
    assert (config.rollout.prompts_per_step, config.rollout.response_length) == (1024, 512)
    assert "needs a critic" in imported.config and "`math` stands in" in imported.config


@pytest.mark.parametrize(
    ("overrides", "verdict"),
    [
        ("algorithm.adv_estimator=remax", "unsupported: algorithm.advantage unknown name 'remax'"),
        ("algorithm.adv_estimator=gae critic.model.path=other", "unsupported: the critic takes"),
        ("algorithm.use_kl_in_reward=1 algorithm.kl_ctrl.type=adaptive", "unsupported: algor"),
        ("actor_rollout_ref.rollout.n=1", "unsupported: rollout.group_size must be at least 2"),
        ("trainer.test_freq=5", "unsupported: eval.every needs rows"),
        ("trainer.save_freq=often", "unsupported: expected a whole number"),
        ("data.max_response_length=9000 trainer.save_freq=400", "mapped: trainer.checkpoint_e"),
        ("actor_rollout_ref.actor.loss_scale_factor=9", "unnecessary: algorithm.scale would be"),
        ("algorithm.adv_estimator=grpo critic.optim.lr=1e-5", "unnecessary: there is no critic"),
        ("trainer.experiment_name=x$(date)", "unsupported: only a shell can work out $(date)"),
        ("data.val_files=$GROUPMESH_ABSENT/x", "unsupported: $GROUPMESH_ABSENT is not set"),
        ("data.val_files=[a,b", "unsupported: '[a,b' has a bracket"),
        ("'data.seed=${other.seed}'", "unsupported: it refers to a key"),
        ("actor_rollout_ref.actor.freeze_vision_tower=False", "mapped: vision.train_tower"),
        ("+data.mm_processor_kwargs.max_pixels=4096", "mapped: vision.max_pixels"),
        ("data.val_files=[a,s3://b/c]", "unsupported: copy it to this machine"),
        ("trainer.val_before_train=True", "unsupported: eval.before_training needs rows"),
        ("~data.shuffle", "unsupported: deleting"),
        ("+my.key=1", "unsupported: it has no counterpart"),
    ],
)  # fmt: skip
def test_what_cannot_be_carried_over_is_reported(convert, overrides, verdict):
    _, imported = convert(f"python main.py {BASE} $GROUPMESH_ABSENT {overrides}")
    assert list(verdicts(imported).values())[-1].startswith(verdict)


@pytest.mark.parametrize("estimator", ["", "algorithm.adv_estimator=gae"])
def test_a_ppo_script_keeps_its_critic(convert, estimator):
    config, imported = convert(
        f"python main.py {BASE} {estimator} critic.optim.lr=2e-5 trainer.critic_warmup=5 "
        "critic.model.path='${actor_rollout_ref.model.path}' algorithm.lam=0.95 "
        "critic.ppo_micro_batch_size_per_gpu=4 algorithm.use_kl_in_reward=True "
        "algorithm.kl_ctrl.kl_coef=0.02 actor_rollout_ref.rollout.top_k=50"
    )
    critic = {"learning_rate": 2e-5, "warmup_steps": 4, "clip_value": 0.5, "gamma": 1, "lam": 0.95}
    assert config.algorithm.critic.model_dump() == critic
    assert (config.rollout.group_size, config.rollout.top_k) == (1, 50)
    assert config.algorithm.kl_reward_coef == 0.02
    assert not any(verdict.startswith("unsupported") for verdict in verdicts(imported).values())


VAL = "actor_rollout_ref.rollout.val_kwargs"


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        (f"{VAL}.n=4", "eval", {"temperature": 0, "samples": 1}),
        (f"{VAL}.n=4 {VAL}.do_sample=True", "eval", {"temperature": 0, "samples": 1}),
        (f"{VAL}.temperature=0.7 {VAL}.do_sample=False", "eval", {"temperature": 0}),
        (f"{VAL}.n=4 {VAL}.temperature=0.7", "eval", {"temperature": 0.7, "samples": 4}),
        ("trainer.test_freq=-1", "eval", {"every": None, "before_training": True}),
        ("trainer.test_freq=5 trainer.val_before_train=False", "eval", {"before_training": False}),
        ("data.train_batch_size=256 trainer.save_freq=-1", "trainer", {"checkpoint_every": 500}),
        (
            "actor_rollout_ref.actor.policy_loss={loss_mode:sapo,tau_pos:2,tau_neg:3}",
            "algorithm",
            {"tau_pos": 2, "tau_neg": 3},
        ),
    ],
)
def test_verls_meaning_is_kept_where_ours_differs(convert, overrides, key, value):
    config, _ = convert(f"python main.py {BASE} data.val_files=b.jsonl {overrides}")
    assert getattr(config, key).model_dump(include=set(value)) == value


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("file://kit/mine.py", "{}/kit/mine.py"),
        ("file:///kit/mine.py", "/kit/mine.py"),
        ("pkg://kit/mine", "kit.mine"),
        ('$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/mine.py', "{}/mine.py"),
        ("$(dirname $0)/mine.py", "{}/mine.py"),
        ("$(git rev-parse --show-toplevel)/mine.py", "{}/FILL-IN.py"),
        ("hdfs://host/mine.py", "{}/FILL-IN.py"),
    ],
)
def test_a_reward_is_found_by_any_spelling_and_never_replaced(convert, tmp_path, path, name):
    config, _ = convert(f"python main.py {BASE} custom_reward_function.path={path}")
    assert [term.name for term in config.reward] == [f"{name.format(tmp_path)}:compute_score"]


def test_a_value_that_is_lost_names_the_key_to_set(convert):
    _, imported = convert(f"python main.py {BASE} data.max_response_length=$(cat length)")
    assert "# Set rollout.response_length, which lacks the script's value" in imported.config


def test_overrides_lie_over_the_scripts_own_config_file(convert, tmp_path):
    script = f"python main.py --config-path=$PWD --config-name mine {BASE} data.seed=2"
    assert "there is no file" in verdicts(convert(script)[1])["--config-name"]
    (tmp_path / "mine.yaml").write_text("defaults: [ppo_trainer]\ndata: {seed: 1, prompt_key: q}")
    config, _ = convert(script)
    assert (config.seed, config.data.prompt_key) == (2, "q")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo data.seed=1", "run.sh: no command has overrides"),
        ("python m.py data.seed=1 \\\n # why\n data.shuffle=True", "run.sh, line 3: this override"),
        ("python m.py data.seed=1 \\ \n +my.key=1", "run.sh, line 2: this override"),
        ('\npython m.py data.seed="1', "run.sh, line 2: a double quote"),
    ],
)
def test_a_mistake_names_its_line(convert, script, message):
    with pytest.raises(UserError, match=re.escape(message)):
        convert(script)


def test_the_command_prints_the_config_alone_and_the_report_beside_it(convert, tmp_path):
    _, imported = convert(SCRIPT, "data.seed=3")
    result = groupmesh("import-verl", "run.sh", "data.seed=3", cwd=tmp_path)
    assert (result.stdout, result.stderr.splitlines()) == (imported.config, imported.report())
    assert "absent.sh: No such file" in groupmesh("import-verl", "absent.sh", code=2).stderr


values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 10**6) | st.floats(-9, 9, width=16)
    | st.text(st.characters(exclude_characters="\\\0\r", codec="utf-8"), max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)  # fmt: skip


def in_hydra(value):
    if isinstance(value, list):
        return f"[{', '.join(map(in_hydra, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_hydra(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return "'" + value.replace("'", "\\'") + "'"
    return "null" if value is None else repr(value)


@seeded
@given(values)
@example({"a": "}", "b": ["{", "x:'"]})
def test_values_come_back_from_hydras_grammar(value):
    assert parse_value(in_hydra(value)) == value


KEYS = sorted(
    {*re.findall(r"(?:^| )\+*([a-z_]+\.[\w.]+)=", SCRIPT, re.MULTILINE), "trainer.nnodes"}
)


@seeded
@given(st.dictionaries(st.sampled_from(KEYS), values.filter(lambda v: type(v) is not dict)))
def test_whatever_the_values_the_config_loads_and_every_key_has_a_verdict(convert, given):
    arguments = [f"{key}={in_hydra(value)}" for key, value in given.items()]
    _, imported = convert(SCRIPT, *arguments)
    assert all(override.verdict and override.reason for override in imported.overrides)
    assert given.keys() <= verdicts(imported).keys()
