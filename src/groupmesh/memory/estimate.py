"""The peak memory of a run, from the sizes of what each process holds.

It assumes that responses take all of `rollout.response_length`. `benchmarks/memory.py` compares it
with real runs, and tests/pretend_gpu with the tensors of the GPU's paths.
"""

import math
from dataclasses import dataclass

from groupmesh.config import Config
from groupmesh.config.parallelism import Layout
from groupmesh.memory.machine import Machine
from groupmesh.memory.shape import ModelShape
from groupmesh.memory.sizing import (
    KEPT_LOGITS,
    MOST_KEPT_KEYS,
    PREFILL_TOKENS,
    SCORED_ROWS,
    default_micro_batch_tokens,
    engine_share,
    logit_rows,
)
from groupmesh.process.hardware import engine_kind, gpus_are_crowded, shares_gpu

# A process's CUDA context with its libraries' kernels and workspaces.
_CONTEXT = 0.8e9
# What the allocator holds beyond the live tensors.
_GPU_SLACK = 1.05
# On the host: the processes that compute nothing, a scoring worker, and torch in an engine or rank.
_SERVICES, _SCORER, _TORCH = 0.62e9, 0.06e9, 0.48e9
# Of the weights, those that the fused decoder copies in order to join them.
_FUSED_SHARE = 0.55
# vLLM's activations, graphs and context, or on a CPU its processes and cache.
_VLLM_EXTRA = 3e9
# A weight's bytes in NF4, with its share of the scales.
_NF4_BYTES = 0.516
# What transformers' chunked delta rule keeps for the gradient, in float32, per value.
_KEPT_BY_DELTA_RULE = 30


@dataclass(frozen=True)
class Prompts:
    """The mean and the longest length of a run's prompts, in tokens."""

    mean: int
    longest: int
    #: For supervised rows, their targets' mean length, which the two above leave out.
    target: int = 0


class Estimate:
    """A run's memory in bytes. `trainer` is one rank's tensors, and `engine` one engine's."""

    def __init__(
        self,
        config: Config,
        shape: ModelShape,
        machine: Machine,
        prompts: Prompts,
        teacher: ModelShape | None = None,
    ) -> None:
        self._config, self._shape, self._machine, self._prompts = config, shape, machine, prompts
        self._item = machine.item_bytes(config.dtype)
        self._ranks = config.trainer.processes * config.trainer.max_nodes
        self._layout = Layout.of(config.trainer, self._ranks)
        lora = config.trainer.lora
        self._adapter = shape.adapter_parameters(lora) if lora else 0
        is_whole = not (config.trainer.shard or config.trainer.quantization)
        self._is_fused = bool(shape.is_fused and lora and is_whole)
        self._kind = engine_kind(config.engine, machine.gpus)
        self._models = 2 if config.algorithm.critic else 1
        self._engines = 0 if config.engine.urls else config.engine.replicas * config.needs_engine
        self.trainer = self._models * self._trainer_state() + self._pass()
        self.engine = self._engine() if self._engines else 0.0
        self._teacher = self._teacher_engine(teacher) if teacher else 0.0
        #: The bytes on the fullest device, with all the processes that use it.
        self.peak = self._on_a_gpu() if machine.gpus else self._on_the_host()

    def _on_a_gpu(self) -> float:
        config, gpus = self._config, self._machine.gpus
        split = config.engine.tensor_parallel
        engines = math.ceil((self._engines + bool(self._teacher)) * split / gpus)
        ranks = math.ceil(self._ranks / gpus)
        sampling = max(engines * self.engine, (engines - 1) * self.engine + self._teacher)
        sampling *= 1 if self._kind == "vllm" else _GPU_SLACK
        training = ranks * self.trainer * _GPU_SLACK
        if not gpus_are_crowded(config, gpus):
            return max(sampling, training) + _CONTEXT
        tensors = max(sampling, training) if shares_gpu(config, gpus) else sampling + training
        return tensors + (engines + ranks) * _CONTEXT

    def _on_the_host(self) -> float:
        """Sums the host memory of all processes, counting each shared page once."""
        config, shape, trainer = self._config, self._shape, self._config.trainer
        engines = self._engines
        weights, dtype = shape.parameters * self._item, self._machine.dtype(config.dtype)
        # Unless they have to be converted, all processes map the same file.
        is_mapped = dtype == shape.stored_dtype
        engine, rank = self.engine, self.trainer
        if self._kind == "vllm":
            engine += _VLLM_EXTRA
        elif shape.is_tuned:  # It lays them out anew, in 16 bits if no digit is lost by that.
            is_16_bits = trainer.lora and shape.stored_dtype != "float32"
            engine += 2 * shape.parameters if is_16_bits else weights
        if not trainer.lora:  # A new version's file and tensors, and a checkpoint's copy.
            engine += 1.2 * weights
            copy = shape.parameters * 12 / (self._ranks // self._layout.replicas)
            rank += max(copy - self._pass(), 0)
        if self._is_fused and is_mapped:
            rank += self._models * _FUSED_SHARE * weights
        ranks_share = bool(trainer.lora) and not (trainer.quantization or trainer.shard)
        sharers = engines + self._ranks * self._models * ranks_share if is_mapped else 0
        services = _SERVICES + config.scoring.workers * _SCORER
        total = services + engines * (engine + _TORCH) + self._ranks * (rank + _TORCH)
        return total - max(sharers - 1, 0) * weights + self._teacher

    def _teacher_engine(self, shape: ModelShape) -> float:
        """Returns the bytes of an engine that only scores. On the host, its process's too."""
        config, machine = self._config, self._machine
        weights = shape.parameters * self._item / config.engine.tensor_parallel
        if machine.gpus and self._kind == "vllm":
            return max(engine_share(config, machine.gpus) * machine.capacity, weights + _VLLM_EXTRA)
        tokens = max(PREFILL_TOKENS, self._prompts.longest + config.rollout.response_length)
        work = tokens * self._item * (shape.cached_values + 3 * shape.mlp)
        work += SCORED_ROWS * shape.vocabulary * (self._item + 8)
        process = _TORCH + (_VLLM_EXTRA if self._kind == "vllm" else weights)
        return weights + work + (config.engine.prefix_cache_mb << 20) + process * (not machine.gpus)

    def _trainer_state(self) -> float:
        """Returns the bytes of weights, gradients and AdamW's moments. What trains is float32."""
        shape, item, trainer = self._shape, self._item, self._config.trainer
        weights = shape.parameters * item
        if trainer.lora:
            state: float = weights + 16 * self._adapter
            if trainer.quantization:
                state -= (shape.parameters - shape.embeddings - shape.experts) * (item - _NF4_BYTES)
        else:
            state = (
                16 * shape.parameters
                + weights * self._config.algorithm.needs_reference / self._models
            )
        if trainer.shard:
            # The embeddings and two layers are whole at a time, as are their new gradients.
            layout, adapter = self._layout, 16 * self._adapter
            dense = (shape.parameters - shape.embeddings - shape.experts) / layout.tensor
            layer = (dense + shape.experts / layout.experts) / shape.layers
            whole = shape.embeddings / layout.tensor + 2 * layer
            # Unless experts are split, each tensor-parallel rank has the same shard of them.
            repeated = (
                shape.experts / shape.parameters * (layout.tensor - 1) * (layout.experts == 1)
            )
            shard = (state - adapter) * (1 + repeated) / (layout.shards * layout.tensor)
            return shard + adapter + whole * (2 * item if trainer.lora else 2 * item + 4)
        # Autocast rounds every matrix, and keeps the copy for the backward pass.
        return state + (weights if not trainer.lora and item < 4 else 0)

    def _pass(self) -> float:
        """Returns the bytes of the largest micro-batch's activations and logits."""
        shape, rollout, trainer = self._shape, self._config.rollout, self._config.trainer
        prompt, size = self._prompts.mean, self._config.episodes_per_group
        response = self._prompts.target or rollout.response_length
        each = response + (prompt / size if shape.is_tuned else prompt)
        groups = trainer.mini_batch_prompts or rollout.prompts_per_step
        episodes = math.ceil(groups * size / self._layout.data)
        budget = trainer.micro_batch_tokens or default_micro_batch_tokens(
            self._prompts.longest, self._machine.device, self._item
        )
        episodes = min(episodes, trainer.micro_batch_size or int(budget / each))
        tokens = max(episodes * each, self._prompts.longest + response)
        sampled = max(episodes, 1) * response
        layer = tokens * self._kept_by_a_layer(keys_seen=(prompt + response) / each)
        if not trainer.gradient_checkpointing:
            return shape.layers * layer + max(self._logits(tokens, sampled), 0.3 * layer)
        inputs = shape.layers * tokens * shape.hidden * self._residual_bytes()
        return inputs + max(self._logits(tokens, sampled), 1.3 * layer)

    def _residual_bytes(self) -> int:
        trainer = self._config.trainer
        return self._item if trainer.lora or trainer.shard else 4

    def _kept_by_a_layer(self, keys_seen: float) -> float:
        """Returns the bytes saved per token. Each answer has its own copy of the prompt's KV."""
        shape, item, trainer = self._shape, self._item, self._config.trainer
        hidden, queries, keys = shape.hidden, shape.queries, shape.keys
        has_flash = self._machine.gpus and item < 4
        attention = 2 * queries + 2 * keys * keys_seen
        if not has_flash or not shape.is_tuned:
            attention = 3 * queries + 2 * keys_seen * (queries if self._machine.gpus else keys)
        if not self._machine.gpus and item < 4:  # The weights of attention are kept too.
            length = self._prompts.mean + self._config.rollout.response_length
            attention += shape.heads * length * (length <= MOST_KEPT_KEYS)
        head_norms = (queries + 2 * keys) * shape.norms_heads
        if self._is_fused and trainer.lora:
            ranks = 7 * trainer.lora.rank
            return item * (4 * hidden + 3 * shape.mlp + attention + head_norms + ranks)
        # transformers' norms keep their input in float32, and autocast a copy for each projection.
        residual = self._residual_bytes()
        norms = (2 * hidden + head_norms) * (4 if trainer.lora else 4 + residual)
        inputs = hidden * (5 if residual > item else 2)
        recurrent = 4 * _KEPT_BY_DELTA_RULE * shape.recurrent_values
        split = (4 * shape.mlp + attention) / self._layout.tensor
        return norms + recurrent + item * (inputs + split)

    def _logits(self, tokens: float, sampled: float) -> float:
        shape, item, config = self._shape, self._item, self._config
        chunk = min(sampled, logit_rows(shape.vocabulary, self._machine.device))
        is_fused = shape.is_tuned and config.trainer.lora and not config.trainer.shard
        if is_fused and not config.algorithm.entropy_coef and not config.algorithm.score_centering:
            return shape.vocabulary * chunk * (item + (8 if self._machine.gpus else 0))
        kept = sampled if sampled * shape.vocabulary <= KEPT_LOGITS else chunk
        per_logit = (4 * kept + 8 * chunk) * (2 if config.algorithm.entropy_coef else 1)
        if not shape.is_tuned:  # The model returns them for every position, padding too.
            per_logit += item * (tokens + sampled)
        # The output layer's gradient is whole before it is added to the others.
        gradient = 0 if config.trainer.lora else shape.hidden * (item + 4)
        return shape.vocabulary * (per_logit + gradient)

    def _engine(self) -> float:
        shape, item, settings = self._shape, self._item, self._config.engine
        rollout, prompt = self._config.rollout, self._prompts.mean
        token, response = shape.cached_values * item, rollout.response_length
        weights, length = shape.parameters * item, self._prompts.longest + response
        if self._kind == "vllm" and self._machine.gpus:
            share = engine_share(self._config, self._machine.gpus) * self._machine.capacity
            held = weights + (rollout.prompt_length + response) * token
            least = held / settings.tensor_parallel + _VLLM_EXTRA
            # With too small a share it does not start, however much the card has free.
            return share if least <= share else max(least, self._machine.capacity)
        opened = rollout.prompts_per_step * (rollout.max_staleness + 1) * rollout.group_size
        episodes = math.ceil(opened / settings.replicas)
        row = length * token + 2 * shape.recurrent_bytes
        rows = min(episodes, settings.max_requests, (settings.cache_mb << 20) // row)
        rows, each = max(rows, 1), response + prompt / (rollout.group_size if shape.is_tuned else 1)
        cache = rows * each * token
        if shape.is_tuned:  # As it grows, the old tensor is copied into a new one.
            cache *= max(2 - 256 / response, 1)
            kept = episodes * (each * token + shape.recurrent_bytes)
            cache += 2 * rows * shape.recurrent_bytes + min(kept, settings.prefix_cache_mb << 20)
        prefill = max(min(rows * prompt / rollout.group_size, PREFILL_TOKENS), length - response)
        work = max(prefill * item * 3 * shape.mlp, rows * shape.vocabulary * (2 * item + 12))
        # Fused, an adapter has about 1.5 times its parameters. The graphs hold a copy.
        return weights + cache + work + 3 * self._adapter * item * (rollout.max_staleness + 1)
