"""What verl's keys become. Where a script leaves one out, verl's default is written, not ours."""

import os
from typing import Any

from groupmesh.config.algorithm import FIXED_AGGREGATION
from groupmesh.data.rows import PROMPT_KEYS
from groupmesh.data.sources import read_records
from groupmesh.errors import UserError
from groupmesh.verl.importing.draft import Draft, as_paths, as_text
from groupmesh.verl.importing.keys import ACTOR, MODEL, ROLLOUT
from groupmesh.verl.importing.machines import map_machines
from groupmesh.verl.importing.outputs import map_outputs

_BATCH, _RESPONSE_LENGTH = 1024, 512
# Any other key of the critic's only tunes how verl computes.
_CHANGE_THE_CRITIC = (
    *("model.path", "model.lora", "model.target_modules", "model.override_config", "optim."),
    *("ppo_mini_batch_size", "ppo_epochs", "shuffle", "grad_clip", "loss_"),
)


def map_keys(draft: Draft) -> None:
    for section in (
        _model,
        _data,
        _rollout,
        _tools,
        _reward,
        _loss,
        _critic,
        _kl_in_reward,
        _sampling,
        _update,
    ):
        section(draft)
    steps = _schedule(draft)
    map_machines(draft)
    map_outputs(draft, steps)


def _model(draft: Draft) -> None:
    draft.copy_paths(f"{MODEL}.path", "model")
    if "{" in as_text(draft.get(f"{MODEL}.custom_chat_template")):
        draft.copy(f"{MODEL}.custom_chat_template", "chat_template")
    if draft.get(f"{ROLLOUT}.dtype") != "bfloat16":
        draft.copy(f"{ROLLOUT}.dtype", "dtype")
    if (frozen := draft.get(key := f"{ACTOR}.freeze_vision_tower")) is not None:
        draft.set("vision.train_tower", not frozen, key)
    draft.copy("data.mm_processor_kwargs.max_pixels", "vision.max_pixels")
    rank, alpha, targets = (
        f"{MODEL}.{key}" for key in ("lora_rank", "lora_alpha", "target_modules")
    )
    if not draft.count(rank):
        draft.set("trainer.lora", None, rank)
        draft.judge("unnecessary", "all weights are trained", alpha, targets)
        return
    draft.copy(rank, "trainer.lora.rank")
    draft.copy(alpha, "trainer.lora.alpha", 16)
    if draft.get(targets) == "all-linear":
        draft.judge("unnecessary", "all linear layers are adapted", targets)
    else:
        draft.copy(targets, "trainer.lora.targets")


def _data(draft: Draft) -> None:
    draft.copy_paths("data.train_files", "data.train")
    draft.copy_paths("data.val_files", "data.eval")
    draft.copy("data.prompt_key", "data.prompt_key")
    draft.copy("data.seed", "seed")
    if (skips := draft.get(key := "data.filter_overlong_prompts")) is not None:
        draft.set("data.overlong", "skip" if skips else "error", key)


def _rollout(draft: Draft) -> None:
    draft.copy("data.train_batch_size", "rollout.prompts_per_step", _BATCH)
    draft.copy(f"{ROLLOUT}.n", "rollout.group_size")
    if _has_critic(draft):
        draft.copy(f"{ROLLOUT}.n", "rollout.group_size", 1)
    elif draft.get(f"{ROLLOUT}.n") is None:
        draft.remarks.append("verl would sample one response for a prompt, and a group here has 8")
    for name, default in (("prompt_length", None), ("response_length", _RESPONSE_LENGTH)):
        draft.copy(f"data.max_{name}", f"rollout.{name}", default)
        draft.copy(f"{ROLLOUT}.{name}", f"rollout.{name}")
    draft.copy(f"{ROLLOUT}.temperature", "rollout.temperature")
    draft.copy(f"{ROLLOUT}.top_p", "rollout.top_p")
    if draft.count(key := f"{ROLLOUT}.top_k"):
        draft.copy(key, "rollout.top_k")


def _tools(draft: Draft) -> None:
    turn, agent = f"{ROLLOUT}.multi_turn", f"{ROLLOUT}.agent"
    draft.copy(f"{agent}.default_agent_loop", "rollout.agent")
    draft.copy_paths(f"{agent}.agent_loop_config_path", "rollout.agents")
    replies, results = f"{turn}.max_assistant_turns", f"{turn}.max_user_turns"
    # The model answers once more after the last of the tools' results.
    limits = [draft.count(replies), draft.count(results) and draft.count(results) + 1]
    if any(limits):
        draft.set("rollout.max_turns", min(filter(None, limits)), replies, results)
    calls, output, form = (
        f"{turn}.{key}" for key in ("max_parallel_calls", "max_tool_response_length", "format")
    )
    if not draft.get(f"{turn}.tool_config_path"):
        draft.judge("unnecessary", "there are no tools", calls, output, form)
        return
    draft.copy_paths(f"{turn}.tool_config_path", "tools")
    draft.copy(calls, "tool_calls.max_parallel", 1)
    draft.copy(output, "tool_calls.max_output", 256)
    if draft.get(form) == "qwen3_coder":
        draft.set("tool_calls.format", "qwen_xml", form)
    else:
        draft.copy(form, "tool_calls.format")
    if not draft.get(f"{agent}.default_agent_loop"):
        draft.remarks.append(
            "Rows with no agent_name get the tools. For verl's way, set rollout.agent: single_turn"
        )


def _reward(draft: Draft) -> None:
    path, name, options = (f"custom_reward_function.{k}" for k in ("path", "name", "reward_kwargs"))
    keywords = draft.under(options)
    if draft.unread & {path, name}:
        draft.judge("unsupported", "the function is not known in full", path, name, *keywords)
        return
    if not draft.get(path):
        draft.set("reward", "math")
        draft.judge("unnecessary", f"there is no {path}", name, *keywords)
        draft.remarks.append(
            "verl picks a scorer by each row's data_source. `math` stands in for those that "
            "compare answers, and pays 0 or 1. For code or search, choose another reward"
        )
        return
    source = as_text(draft.get(path)).removeprefix("file://")
    if source.startswith("pkg://"):
        source = source.removeprefix("pkg://").removesuffix(".py").replace("/", ".")
    elif "://" in source or not source.endswith(".py"):
        draft.judge("unsupported", "give a local .py file, or pkg://", path, name, *keywords)
        return
    term: dict[str, Any] = {"name": f"{source}:{draft.get(name, 'compute_score')}"}
    for key in keywords:
        *parents, last = ["options", *key.removeprefix(f"{options}.").split(".")]
        node = term
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[last] = draft.get(key)
    draft.set("reward", term if keywords else term["name"], path, name, *keywords)


def _loss(draft: Draft) -> None:
    estimator = draft.get(key := "algorithm.adv_estimator")
    if _has_critic(draft):
        draft.set("algorithm.advantage", "gae", key)
    elif estimator is None:
        draft.remarks.append(
            "verl's default estimator, gae, needs a critic, and the script names none. This "
            "config has grpo"
        )
    else:
        draft.set("algorithm.advantage", as_text(estimator).removesuffix("_vectorized"), key)
    draft.copy("algorithm.norm_adv_by_std_in_grpo", "algorithm.norm_by_std")
    draft.copy(loss := f"{ACTOR}.policy_loss.loss_mode", "algorithm.loss")
    if as_text(draft.get(loss)) in FIXED_AGGREGATION:
        draft.judge("unnecessary", "this loss has its own aggregation", f"{ACTOR}.loss_agg_mode")
    else:
        draft.copy(f"{ACTOR}.loss_agg_mode", "algorithm.aggregation")
    if (ratio := draft.get(key := f"{ACTOR}.clip_ratio")) is not None:
        hidden = "In verl, clip_ratio_low and clip_ratio_high hide it unless they are null"
        draft.set("algorithm.clip_ratio", ratio, key, remark=hidden)
    for theirs, ours in {
        "clip_ratio_low": "clip_low",
        "clip_ratio_high": "clip_high",
        "clip_ratio_c": "dual_clip",
        "tau_pos": "tau_pos",
        "tau_neg": "tau_neg",
        "loss_scale_factor": "scale",
        "entropy_coeff": "entropy_coef",
        "ppo_epochs": "ppo_epochs",
    }.items():
        draft.copy(f"{ACTOR}.{theirs}", f"algorithm.{ours}")
    used, weight, kind = (f"{ACTOR}.{k}" for k in ("use_kl_loss", "kl_loss_coef", "kl_loss_type"))
    if draft.get(used):
        draft.set("algorithm.kl_coef", draft.get(weight, 0.001), used, weight)
        draft.copy(kind, "algorithm.kl")
    draft.judge("unnecessary", "there is no KL term", used, weight, kind)


def _has_critic(draft: Draft) -> bool:
    """verl's default estimator is gae, whose critic's path is then always given."""
    if (estimator := draft.get("algorithm.adv_estimator")) is None:
        return bool(draft.under("critic")) and draft.get("critic.enable") is not False
    return as_text(estimator) == "gae"


def _critic(draft: Draft) -> None:
    if not _has_critic(draft):
        return
    draft.copy("critic.optim.lr", "algorithm.critic.learning_rate", 1e-5)
    draft.copy("critic.cliprange_value", "algorithm.critic.clip_value")
    draft.copy("algorithm.gamma", "algorithm.critic.gamma")
    draft.copy("algorithm.lam", "algorithm.critic.lam")
    # verl's actor first learns in the step that has this number.
    if first := draft.count(key := "trainer.critic_warmup"):
        draft.set("algorithm.critic.warmup_steps", first - 1, key)
    draft.judge("unnecessary", "gae always has a critic", "critic.enable")
    for key in draft.under("critic"):
        name = key.removeprefix("critic.")
        twin = f"{MODEL}.{name[6:]}" if name.startswith("model.") else f"{ACTOR}.{name}"
        if name.startswith(_CHANGE_THE_CRITIC) and draft.get(key) != draft.get(twin):
            draft.judge("unsupported", f"the critic takes this from {twin}", key)
        draft.judge("unnecessary", "the critic has the actor's model and settings", key)


def _kl_in_reward(draft: Draft) -> None:
    used, kind = "algorithm.use_kl_in_reward", "algorithm.kl_penalty"
    weight, control = "algorithm.kl_ctrl.kl_coef", "algorithm.kl_ctrl.type"
    if draft.get(used):
        draft.set("algorithm.kl_reward_coef", draft.get(weight, 0.001), used, weight)
        draft.copy(kind, "algorithm.kl_reward")
        if draft.get(control, "fixed") != "fixed":
            draft.judge("unsupported", "algorithm.kl_reward_coef stays fixed", control)
        draft.judge("unnecessary", "the weight is fixed", *draft.under("algorithm.kl_ctrl"))
    draft.judge("unnecessary", "there is no KL in the reward", used)


def _sampling(draft: Draft) -> None:
    """Maps the keys for redraws, the length penalty and importance sampling correction."""
    used, tries = (f"algorithm.filter_groups.{key}" for key in ("enable", "max_num_gen_batches"))
    if draft.get(used):
        draft.set(
            "algorithm.max_redraws",
            draft.count(tries) - 1 if draft.count(tries) else 9,
            used,
            tries,
        )
    draft.judge("unnecessary", "groups are not filtered", used, tries)

    used, length, factor = (
        f"reward_model.overlong_buffer.{key}" for key in ("enable", "len", "penalty_factor")
    )
    whole = draft.count(f"{ROLLOUT}.response_length") or draft.count("data.max_response_length")
    if draft.get(used) and draft.count(length):
        share = draft.count(length) / (whole or _RESPONSE_LENGTH)
        draft.set("algorithm.overlong_share", share, used, length)
        draft.copy(factor, "algorithm.overlong_penalty")
    draft.judge("unnecessary", "there is no length penalty", used, length, factor)

    level, threshold, bypass = (
        f"algorithm.rollout_correction.{key}"
        for key in ("rollout_is", "rollout_is_threshold", "bypass_mode")
    )
    if draft.get(bypass):
        draft.set("algorithm.old_log_probs", "sampler", bypass)
    elif draft.get(level):
        draft.copy(level, "algorithm.rollout_weights.level")
        draft.copy(threshold, "algorithm.rollout_weights.threshold")
    draft.judge("unnecessary", "it changes nothing with these settings", level, threshold, bypass)


def _update(draft: Draft) -> None:
    draft.copy(f"{ACTOR}.optim.lr", "trainer.learning_rate", 1e-6)
    draft.copy(f"{ACTOR}.optim.weight_decay", "trainer.weight_decay", 0.01)
    draft.copy(f"{ACTOR}.grad_clip", "trainer.max_grad_norm")
    draft.copy(f"{MODEL}.enable_gradient_checkpointing", "trainer.gradient_checkpointing", True)
    draft.copy(f"{ACTOR}.ppo_mini_batch_size", "trainer.mini_batch_prompts", 256)
    draft.copy(f"{ACTOR}.shuffle", "trainer.shuffle")
    dynamic, tokens, size = (
        f"{ACTOR}.{key}"
        for key in ("use_dynamic_bsz", "ppo_max_token_len_per_gpu", "ppo_micro_batch_size_per_gpu")
    )
    if draft.get(dynamic):
        draft.set("trainer.micro_batch_tokens", draft.get(tokens, 16384), dynamic, tokens)
    else:
        draft.copy(size, "trainer.micro_batch_size")
    spare = dynamic, tokens, size, size.removesuffix("_per_gpu")
    draft.judge("unnecessary", "the size of a micro-batch does not change the gradient", *spare)


def _schedule(draft: Draft) -> int:
    """Maps the steps and the learning rate's schedule. Returns the steps, or 0 if unknown."""
    epochs, total = "trainer.total_epochs", "trainer.total_training_steps"
    if steps := draft.count(total):
        draft.set("trainer.steps", steps, total)
        draft.judge("unnecessary", f"{total} decides", epochs)
    else:
        try:
            files = [
                os.path.expanduser(as_text(f)) for f in as_paths(draft.get("data.train_files"))
            ]
            rows = sum(1 for _ in read_records(files, [PROMPT_KEYS]))
        except UserError:
            advice = "epochs * rows // rollout.prompts_per_step, as the rows cannot be read here"
            draft.judge("unsupported", f"set trainer.steps to {advice}", epochs)
            draft.remarks += [] if draft.get(epochs) else [f"Set trainer.steps to {advice}"]
        else:
            batch = draft.count("data.train_batch_size") or _BATCH
            steps = draft.count(epochs, 30) * (rows // batch)
            if steps:
                draft.set("trainer.steps", steps, epochs, remark=f"There are {rows} rows")
            draft.judge("unsupported", f"{rows} rows make no step of {batch} prompts", epochs)
    draft.copy(f"{ACTOR}.optim.lr_scheduler_type", "trainer.schedule")
    warmup, ratio = f"{ACTOR}.optim.lr_warmup_steps", f"{ACTOR}.optim.lr_warmup_steps_ratio"
    if draft.count(warmup):
        draft.copy(warmup, "trainer.warmup_steps")
    elif share := draft.get(ratio):
        if steps and isinstance(share, int | float):
            draft.set("trainer.warmup_steps", int(share * steps), ratio)
        draft.judge("unsupported", "set trainer.warmup_steps to this share of the steps", ratio)
    draft.judge("unnecessary", "it adds no warm-up", warmup, ratio)
    return steps
