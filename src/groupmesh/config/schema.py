"""The keys of a run's config. docs/config.md is generated from the docstrings here."""

from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from groupmesh.config.algorithm import Algorithm
from groupmesh.config.data import Data
from groupmesh.config.engine import EngineSettings
from groupmesh.config.environment import EnvironmentOrName
from groupmesh.config.evaluation import Eval
from groupmesh.config.external import External
from groupmesh.config.plan_execute import PlanExecute
from groupmesh.config.rewards import RewardSettings, RewardTerm
from groupmesh.config.section import (
    Count,
    CountOrZero,
    FilePath,
    KeyProblem,
    ModelName,
    NotNegative,
    Positive,
    Section,
    Text,
    as_entries,
    as_list,
)
from groupmesh.config.sources import REASONING_GYM, SEEDS, Generated
from groupmesh.config.tools import ToolCalls, ToolEntry
from groupmesh.config.trackers import Tracker
from groupmesh.config.vision import Vision

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Rollout(Section):
    agent: Text | None = None
    """What runs an episode, unless the row has an `agent_name`. Unset: `environment` if there
    is one, `command` for an `external.command`, `tool` if there are `tools`, else `single_turn`."""
    agents: Annotated[list[FilePath], BeforeValidator(as_list)] = Field(default_factory=list)
    """Python files that register agents, or YAML lists of `name`, `_target_` and parameters."""
    workers: Annotated[Count, Field(le=256)] = 1
    """Agent-loop processes. Each runs many episodes at once."""
    prompts_per_step: Annotated[Count, Field(le=65536)] = 4
    """Groups in each step, whatever the number of trainer processes. With `sft`, rows."""
    group_size: Annotated[Count, Field(le=4096)] = 8
    """Episodes for each prompt. It is at least 2 where their rewards are compared."""
    prompt_length: Count = 512
    """The most tokens in a prompt, with its template."""
    response_length: Count = 256
    """The most tokens that follow a prompt: the model's turns, and all between them."""
    turn_length: Count | None = None
    """The most tokens in one turn of the model. Unset: what is left of `response_length`."""
    reasoning_length: Count | None = None
    """After this many tokens of [reasoning](reasoning.md) in a turn, it is closed, and the model
    has to answer. Unset: no limit."""
    max_turns: Count = 16
    """Calls of the model in one episode."""
    episode_seconds: Positive | None = None
    """An episode that takes longer ends, and is scored as it stands. Unset: no limit."""
    temperature: Annotated[Positive, Field(ge=0.01)] = 1.0
    """The sampling temperature. The trainer applies it too."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Nucleus sampling. The trainer renormalises over the nucleus too."""
    top_k: CountOrZero = 0
    """Top-k sampling, before `top_p`. The trainer renormalises too. 0 keeps every token."""
    max_staleness: CountOrZero = 0
    """How many steps sampling may run ahead of training."""
    take: Literal["in_order", "first_done"] = "in_order"
    """Which groups a step trains. With `first_done`, a [slow group](speed.md#slow-groups) is
    passed over, and trains in a later step."""
    max_straggler_staleness: CountOrZero | None = None
    """With `first_done`, a step waits for a group that would otherwise get staler than this.
    Unset: `max_staleness` + 16."""

    @property
    def straggler_staleness(self) -> int:
        given = self.max_straggler_staleness
        return self.max_staleness + 16 if given is None else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.take == "first_done" and not self.max_staleness:
            raise KeyProblem(
                "take", "has no groups to choose among. Set max_staleness to 1 or more"
            )
        if self.max_straggler_staleness is not None and self.take != "first_done":
            raise KeyProblem("max_straggler_staleness", "would be ignored, as take is in_order")
        if self.straggler_staleness < self.max_staleness:
            raise KeyProblem("max_straggler_staleness", "must be at least max_staleness")
        return self


class Lora(Section):
    rank: Count = 16
    """The adapter's rank."""
    alpha: Positive = 32.0
    """The adapter's output is scaled by `alpha / rank`."""
    targets: Annotated[list[Text], Field(min_length=1), BeforeValidator(as_list)] | None = None
    """Names of the linear layers to adapt. Unset: all but the output layer, `lm_head`."""


class TrainerSettings(Section):
    steps: Count = 100
    """Steps in the whole run. Raise it to train a finished run further."""
    learning_rate: NotNegative | None = None
    """AdamW's peak rate. Unset: 1e-4 with LoRA, 1e-6 without."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls towards 0 after the warm-up."""
    warmup_steps: CountOrZero = 0
    """Steps over which the rate rises."""
    weight_decay: NotNegative = 0.0
    """AdamW's weight decay, for matrices only."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm. `null` never clips."""
    lora: Lora | None = Lora()
    """`null` trains all weights."""
    quantization: Literal["nf4"] | None = None
    """Keep the trainer's frozen linear layers in [4 bits](models.md#a-quantized-base)."""
    mini_batch_prompts: Count | None = None
    """Groups in each optimizer step. Unset: the whole batch."""
    shuffle: bool = False
    """Deal groups into mini-batches in a new seeded order for each epoch."""
    micro_batch_tokens: Count | None = None
    """Tokens in each forward pass. Unset: the longest prompt plus 1,024 on a CPU. On a GPU it is
    plus 8,192, or half of that in float32."""
    micro_batch_size: Count | None = None
    """Episodes in each forward pass, in place of a token budget."""
    gradient_checkpointing: bool = False
    """Recompute activations, to save memory."""
    processes: Annotated[Count, Field(le=256)] = 1
    """Ranks on each node. With GPUs, each needs its own."""
    min_nodes: Annotated[Count, Field(le=4096)] = 1
    """Training waits while it has fewer nodes than this."""
    max_nodes: Annotated[Count, Field(le=4096)] = 1
    """Nodes join up to this number. `train` starts them all on this machine."""
    shared: bool = True
    """On a mesh, use its [shared trainer](shared-trainer.md) if the run fits that."""
    shard: bool = False
    """Split weights, gradients and optimizer among the ranks with FSDP2. The next three keys
    turn it on. See [large models](large-models.md)."""
    shard_size: Count | None = None
    """Ranks that hold one copy of the model between them (hybrid sharding). Unset: all."""
    tensor_parallel: Count = 1
    """Ranks that split each layer's matmuls. It divides `processes`."""
    expert_parallel: Count = 1
    """Ranks that each hold other experts. It is a multiple of `tensor_parallel`."""
    checkpoint_every: Count = 10
    """Steps between checkpoints. The last step and an interrupt save one too."""
    keep_checkpoints: Count = 2
    """Older ones are deleted, except the [best](evaluation.md#the-best-step)."""
    max_failed_share: Annotated[NotNegative, Field(le=1)] = 0.5
    """The run stops when more than this share of recent episodes has no reward."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.micro_batch_size and self.micro_batch_tokens:
            raise KeyProblem("micro_batch_size", "cannot be set together with micro_batch_tokens")
        if self.shuffle and not self.mini_batch_prompts:
            raise KeyProblem("shuffle", "would be ignored, because mini_batch_prompts is not set")
        self._check_parallelism()
        if self.quantization and (self.shard or not self.lora):
            raise KeyProblem("quantization", "needs lora, and cannot be set together with shard")
        if self.min_nodes > self.max_nodes:
            raise KeyProblem("max_nodes", "must be at least min_nodes")
        if self.learning_rate is None:
            self.learning_rate = 1e-4 if self.lora else 1e-6
        return self

    def _check_parallelism(self) -> None:
        tensor, experts = self.tensor_parallel, self.expert_parallel
        copy = self.shard_size or self.processes * self.max_nodes
        if self.shard_size or tensor > 1 or experts > 1:
            if not self.shard and "shard" in self.model_fields_set:
                raise KeyProblem(
                    "shard", "is needed by shard_size, tensor_parallel and expert_parallel"
                )
            self.shard = True
        if self.processes % tensor:
            raise KeyProblem("tensor_parallel", "must divide processes")
        if experts > 1 and (experts % tensor or copy % experts):
            raise KeyProblem(
                "expert_parallel",
                f"must be a multiple of tensor_parallel, and divide the {copy} ranks of a copy",
            )
        if copy % tensor or self.processes * self.max_nodes % copy:
            raise KeyProblem(
                "shard_size",
                "must be a multiple of tensor_parallel, and divide processes x max_nodes",
            )


class Teacher(Section):
    model: ModelName
    """A causal language model with the same tokenizer: a hub name or a folder."""
    coef: Positive = 1.0
    """A token's advantage gains this times the teacher's logprob minus the sampler's."""
    add_reward: bool = True
    """Add the reward's advantage to that. Unset: not under `preset: distill` with no `reward`."""


class Recovery(Section):
    deadline: Annotated[Positive, Field(ge=2)] = 60.0
    """Seconds of silence after which a process is replaced. A lease lasts half as long."""
    restarts: CountOrZero = 3
    """How often in a row a process may die before the run ends."""
    save_deadline: Annotated[Count, Field(le=86400)] = 1800
    """Seconds that ranks have to end their update and save, once they are told to stop."""


class Config(RewardSettings):
    model: ModelName
    """A causal language model: a hub name or a folder."""
    model_revision: Text | None = None
    """A hub branch, tag or commit. A run keeps the commit that it started with. A shared mesh
    takes none."""
    start_from: FilePath | None = None
    """Weights to [begin with](branching.md): a run's directory for its latest checkpoint,
    `RUN@STEP`, `RUN@best`, or a PEFT adapter's folder. Unset: those of `model`."""
    chat_template: Text | None = None
    """A Jinja template, a `.jinja` file, or `raw`. Unset: the model's own, or else `raw`."""
    chat_template_kwargs: dict[Identifier, JsonValue] = Field(default_factory=dict)
    """Variables for the template, such as `{enable_thinking: false}`."""
    output_dir: FilePath
    """The run's directory."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the order of prompts, the samples and the adapter's starting weights."""
    dtype: Dtype = "auto"
    """Precision of matmuls. `auto` is bfloat16 where the hardware has it, else float32."""
    data: Data
    rollout: Rollout = Rollout()
    tools: Annotated[list[ToolEntry], BeforeValidator(as_entries)] = Field(default_factory=list)
    """What agents may call: a name or a list of entries."""
    tool_calls: ToolCalls = ToolCalls()
    environment: EnvironmentOrName = None
    """An [environment](environments.md) with `reset` and `step`: a name, or an entry. With it,
    `data` may be left out, and the rows are then seeds."""
    vision: Vision = Vision()
    plan_execute: PlanExecute = PlanExecute()
    external: External = Field(default_factory=dict, validate_default=True)
    algorithm: Algorithm = Algorithm()
    teacher: Teacher | None = None
    """The model to [distil](distillation.md)."""
    trainer: TrainerSettings = Field(default_factory=TrainerSettings)
    eval: Eval = Eval()
    engine: EngineSettings = EngineSettings()
    recovery: Recovery = Recovery()
    episodes_mb: CountOrZero = 1024
    """Room for episodes in the run's directory. The oldest steps go first, and 0 keeps none."""
    trackers: Annotated[list[Tracker], BeforeValidator(as_entries)] = Field(default_factory=list)
    """Where else metrics go: a name or a list of entries."""

    @property
    def uses_reward(self) -> bool:
        """Tells if training's episodes are scored. Evaluation's always are."""
        return not self.algorithm.is_supervised and (not self.teacher or self.teacher.add_reward)

    @property
    def compares_rewards(self) -> bool:
        """Tells if a group whose rewards are all equal teaches nothing."""
        return self.uses_reward and not self.teacher and not self.algorithm.critic

    @property
    def needs_engine(self) -> bool:
        """Tells if a training run samples at all."""
        return not self.algorithm.is_supervised or self.eval.is_scheduled

    @property
    def episodes_per_group(self) -> int:
        return 1 if self.algorithm.is_supervised else self.rollout.group_size

    @model_validator(mode="before")
    @classmethod
    def _distil_alone(cls, given: Any) -> Any:
        match given:
            case {"algorithm": {"preset": "distill"}, "teacher": dict(teacher)}:
                return given | {"teacher": {"add_reward": "reward" in given} | teacher}
        return given

    @model_validator(mode="before")
    @classmethod
    def _play_seeds(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not given.get("environment"):
            return given
        data = given.get("data") or {}
        if not isinstance(data, dict) or "train" in data:
            return given
        return given | {"data": {split: {"generator": SEEDS} for split in ("train", "eval")} | data}

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        sources = [*self.data.train, *(self.data.eval or ())]
        generated = [source for source in sources if isinstance(source, Generated)]
        if not self.environment and any(source.generator == SEEDS for source in generated):
            raise KeyProblem(
                "environment", "is required, to play the rows of the generator `seeds`"
            )
        with_scorer = sum(source.is_reasoning_gym for source in generated)
        if "reward" not in self.model_fields_set and (self.environment or with_scorer):
            if with_scorer and (self.environment or with_scorer < len(sources)):
                raise KeyProblem(
                    "reward", "is required: only some rows have reasoning-gym's scorer"
                )
            self.reward = [RewardTerm(name=REASONING_GYM if with_scorer else "agent")]
        if self.data.curriculum and not self.compares_rewards:
            raise KeyProblem("data.curriculum", "needs a method that compares a group's rewards")
        if self.rollout.take == "first_done" and self.data.curriculum:
            raise KeyProblem("rollout.take", "must be in_order under data.curriculum")
        if self.data.curriculum and self.algorithm.max_redraws:
            raise KeyProblem(
                "data.curriculum",
                "would never see a group without signal. Set algorithm.max_redraws to 0",
            )
        return self

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        algorithm = self.algorithm
        if algorithm.preset == "distill" and not self.teacher:
            raise KeyProblem("teacher.model", "is required by preset 'distill'")
        if algorithm.is_supervised and self.teacher:
            raise KeyProblem("teacher", "would be ignored, because preset 'sft' samples nothing")
        if self.rollout.group_size < 2 and self.uses_reward and not algorithm.critic:
            raise KeyProblem("rollout.group_size", "must be at least 2, to compare rewards")
        for key in ("critic", "kl_reward_coef", "max_redraws", "overlong_share"):
            if getattr(algorithm, key) and not self.uses_reward:
                raise KeyProblem(f"algorithm.{key}", "would be ignored, because no reward is used")
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        rollout, trainer = self.rollout, self.trainer
        if self.plan_execute != PlanExecute() and not self.tools:
            raise KeyProblem("plan_execute", "would be ignored, because there are no `tools`")
        # An agent outside brings its own tools, and so may supervised rows.
        is_outside = rollout.agent == "external" or bool(self.external.command)
        is_outside |= bool(self.environment and self.environment.name == "verifiers")
        has_tools = self.tools or is_outside or self.algorithm.is_supervised
        if self.tool_calls != ToolCalls() and not has_tools:
            raise KeyProblem("tool_calls", "would be ignored, because there are no `tools`")
        for entry in self.tools:
            if entry.name == "python" and entry.options["seconds"] >= self.tool_calls.timeout:
                raise KeyProblem("tool_calls.timeout", "must be above the `seconds` of 'python'")
        longest = min(rollout.response_length, rollout.turn_length or rollout.response_length)
        if (rollout.reasoning_length or 0) >= longest:
            raise KeyProblem(
                "rollout.reasoning_length", f"leaves no room for an answer in {longest} tokens"
            )
        for key in ("chat_template_kwargs", "rollout.reasoning_length"):
            if self.engine.kind == "openai" and attrgetter(key)(self):
                raise KeyProblem(key, "would be ignored by a chat server")
        if trainer.shard and self.dtype == "float16":
            raise KeyProblem("trainer.shard", "does not work in float16. Use bfloat16")
        if self.engine.share_gpu and rollout.max_staleness:
            raise KeyProblem(
                "engine.share_gpu", "leaves no time to sample ahead: set max_staleness 0"
            )
        if rollout.agent is None:
            default = (
                "command" if self.external.command else "tool" if self.tools else "single_turn"
            )
            default = "environment" if self.environment else default
            self.rollout = rollout.model_copy(update={"agent": default})
        if self.eval.is_scheduled and not self.data.eval:
            key = "eval.every" if self.eval.every else "eval.before_training"
            raise KeyProblem(key, "needs rows in data.eval")
        if rollout.prompts_per_step % (trainer.mini_batch_prompts or 1):
            raise KeyProblem("trainer.mini_batch_prompts", "must divide rollout.prompts_per_step")
        return self
