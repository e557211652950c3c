"""verl's keys that become no key here, and why. A pattern's `*` matches dots too."""

from fnmatch import fnmatchcase
from typing import Any

from groupmesh.verl.importing.overrides import Override

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
# Other releases' and recipes' spellings, by how they start.
_SPELLINGS = {
    "reward.custom_reward_function.": "custom_reward_function.",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward_manager.name": "reward_model.reward_manager",
    "reward.reward_model.": "reward_model.",
    "reward.reward_kwargs.": "reward_model.reward_kwargs.",
    "reward_model.reward_kwargs.overlong_buffer_cfg.": "reward_model.overlong_buffer.",
    "algorithm.rollout_is": "algorithm.rollout_correction.rollout_is",
    f"{ACTOR}.optim.clip_grad": f"{ACTOR}.grad_clip",
    f"{ACTOR}.optim.warmup_style": f"{ACTOR}.optim.lr_scheduler_type",
    f"{ACTOR}.optim.lr_decay_style": f"{ACTOR}.optim.lr_scheduler_type",
    f"{ACTOR}.policy_loss.tau_": f"{ACTOR}.tau_",
    f"{ACTOR}.policy_loss.rollout_correction.": "algorithm.rollout_correction.",
    f"{MODEL}.lora.rank": f"{MODEL}.lora_rank",
    f"{MODEL}.lora.alpha": f"{MODEL}.lora_alpha",
    f"{ROLLOUT}.multi_turn.max_turns": f"{ROLLOUT}.multi_turn.max_assistant_turns",
}

# With one of these values a key asks for what happens anyway. With another, the reason applies.
_ONLY: dict[str, tuple[tuple[Any, ...], str]] = {
    "*.top_k": ((-1, 0), "rollout.top_k applies to evaluation too"),
    "*.pipeline_model_parallel_size": ((1,), "there is no pipeline. trainer.shard splits layers"),
    "*_parallel_size": ((1,), "only weights, matmuls and experts are split, among several GPUs"),
    "*offload": ((False,), "only engine.share_gpu moves the trainer off its GPU"),
    "*.offload_policy": ((False,), "the optimizer stays on the GPUs during an update"),
    "*.trust_remote_code": ((False,), "a model's own code is not run"),
    "*.strategy": (("fsdp", "fsdp2"), "the trainer uses FSDP2"),
    "model_engine": (("dp",), "the trainer uses FSDP2"),
    "data.truncation": (("error",), "prompts are never cut. data.overlong: skip leaves them out"),
    "data.shuffle": ((True,), "each epoch is shuffled"),
    "data.image_key": (("images",), "rename the column to `images`"),
    "data.video_key": (("videos",), "rename the column to `videos`"),
    "data.reward_fn_key": (("data_source",), "rename the column to `data_source`"),
    "data.train_max_samples": ((-1,), "all rows are used"),
    "algorithm.gamma": ((1,), "only gae discounts rewards"),
    "algorithm.use_pf_ppo": ((False,), "samples are not resampled"),
    "critic.enable": ((False,), "only gae has a critic"),
    "reward_model.enable": ((False,), "add a `model` or `judge` term to `reward`"),
    "reward_model.reward_manager": (("naive", "batch", "prime", "dapo"), "use a reward function"),
    "trainer.critic_warmup": ((0,), "only gae has a critic"),
    "trainer.resume_mode": (("auto",), "a run always resumes. Another output_dir starts afresh"),
    "trainer.val_only": ((False,), "use `groupmesh eval`"),
    "trainer.device": (("cuda", "cpu"), "only CUDA and CPUs are used"),
    f"{ACTOR}.optim.optimizer": (("AdamW", "adam"), "the optimizer is AdamW"),
    f"{ACTOR}.optim.betas": (([0.9, 0.999],), "AdamW's betas are 0.9 and 0.999"),
    f"{ACTOR}.optim.min_lr_ratio": ((0,), "a schedule falls to 0"),
    f"{ROLLOUT}.name": (("vllm", "hf"), "vLLM or the built-in engine samples"),
    f"{ROLLOUT}.do_sample": ((True,), "training always samples"),
    f"{ROLLOUT}.ignore_eos": ((False,), "a response ends at its end token"),
    f"{ROLLOUT}.multi_turn.tool_response_truncate_side": (("middle",), "the middle is left out"),
}

_UNNECESSARY = {
    "there is no critic": "critic.* algorithm.lam trainer.max_critic_ckpt_to_keep",
    "it tunes KL in the reward": "algorithm.kl_ctrl.* algorithm.kl_penalty",
    "the trainer computes the reference's logprobs in its own batches": "actor_rollout_ref.ref.*",
    "there is no Ray": "ray_kwargs.* ray_init.* trainer.ray_* transfer_queue.*",
    "there is no Hydra": "hydra.*",
    "episodes are kept in the run's directory": (
        "trainer.log_val_generations trainer.*_data_dir *.log trainer.val_generations_*"
    ),
    "tracing is set by OTEL_EXPORTER_OTLP_ENDPOINT": (
        f"global_profiler.* *.profiler.* {ROLLOUT}.trace.* {ROLLOUT}.prometheus.*"
    ),
    "a checkpoint holds all that a resume needs": f"{ACTOR}.checkpoint.*",
    "rows are streamed, and keep their messages": (
        "data.return_* data.dataloader_num_workers data.filter_overlong_prompts_workers "
        "data.val_batch_size data.validation_shuffle data.gen_batch_size *.use_shm"
    ),
    "the sampler's logprobs are always kept": f"{ROLLOUT}.calculate_log_probs {ROLLOUT}.log_prob_*",
    "sampled tokens are never encoded again": (
        "*.tokenization_sanity_check_mode *.use_inference_chat_template"
    ),
    "an agent decides how many turns there are": f"{ROLLOUT}.multi_turn.enable {ROLLOUT}.mode",
    "a group is drawn again if its rewards are all equal": "algorithm.filter_groups.metric",
    "scoring always runs beside sampling": (
        "reward_model.launch_reward_fn_async reward_model.use_reward_loop reward.num_workers "
        "reward_model.num_workers reward_model.reward_kwargs.max_resp_len"
    ),
    "`dtype` and `seed` cover the sampler and the trainer": "*dtype *.seed *.data_loader_seed",
    "it tunes verl's trainer, and not what is learned": (
        "*.use_remove_padding *.use_fused_kernels *.fused_kernel_options.* *.use_liger "
        "*.use_torch_compile *.entropy_checkpointing *.entropy_from_logits_with_chunking "
        "*.fsdp_config.* actor_rollout_ref.hybrid_engine actor_rollout_ref.nccl_timeout "
        "trainer.balance_batch trainer.use_legacy_worker_impl *.calculate_entropy"
    ),
    "it tunes verl's sampler. engine.arguments go to vLLM": " ".join(
        f"{ROLLOUT}.{name}"
        for name in (
            "enforce_eager", "free_cache_engine", "enable_chunked_prefill", "enable_prefix_caching",
            "enable_sleep_mode", "max_num_batched_tokens", "max_model_len", "load_format",
            "layered_summon", "disable_log_stats", "multi_stage_wake_up", "cudagraph_*",
            "engine_kwargs.*", "checkpoint_engine.*", "update_weights_*", "agent.num_workers",
        )
    ),
}  # fmt: skip

_UNSUPPORTED = {
    "there is no Megatron trainer": "*.megatron.*",
    "add a `model` or `judge` term to `reward`": "reward_model.model.* reward_model.rollout.*",
    "the `code` reward runs programs in a local sandbox": "*.sandbox_fusion.*",
    "change the model's config.json": f"{MODEL}.override_config.*",
    "merge the adapter into the model first": f"{MODEL}.lora_adapter_path",
    "verl's checkpoints are not read. Give a merged one as `model`": "trainer.resume_from_path",
    "set the variable in a `chat_template` of your own": "data.apply_chat_template_kwargs.*",
    "write the rows to a file": "data.custom_cls.* data.sampler.* data.datagen.*",
    "write the other side as an agent": f"{ROLLOUT}.multi_turn.interaction_config_path",
}


def current_name(key: str) -> str:
    for other, current in _SPELLINGS.items():
        if key.startswith(other):
            key = current + key.removeprefix(other)
    return key


def explain(override: Override) -> None:
    """Gives a verdict to a key that was not mapped to anything."""
    key, value = current_name(override.key), override.value
    spare = _reason(key, _UNNECESSARY)
    only = next((rule for pattern, rule in _ONLY.items() if fnmatchcase(key, pattern)), None)
    if value in (None, "", {}, []):
        override.judge("unnecessary", "it is empty")
    elif only and value in only[0]:
        override.judge("unnecessary", "this is what happens anyway")
    elif only and not key.startswith(("actor_rollout_ref.ref.", "critic.")):
        override.judge("unsupported", only[1])
    elif (refusal := _reason(key, _UNSUPPORTED)) or not spare:
        override.judge("unsupported", refusal or "it has no counterpart")
    else:
        override.judge("unnecessary", spare)


def _reason(key: str, table: dict[str, str]) -> str:
    for reason, patterns in table.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return reason
    return ""
