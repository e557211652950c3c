"""The JSON bodies of Tinker's requests. A key that is not declared here has to be empty."""

import json
import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from groupmesh.config.algorithm import MAX_TOP_LOGPROBS
from groupmesh.config.section import KeyProblem, first_problem
from groupmesh.errors import UserError

Id = Annotated[str, Field(pattern="^[a-z0-9][a-z0-9-]{0,39}$")]


def plain_id(given: Any) -> Any:
    """The SDK names a model that it loads SESSION:train:NUMBER, which no run can be called."""
    match = isinstance(given, str) and re.fullmatch("(.{1,60}):train:([0-9]{1,9})", given)
    return f"{match[1]}-{int(match[2]):06}" if match else given


ModelId = Annotated[str, Field(pattern="^[a-z0-9][a-z0-9-]{0,62}$"), BeforeValidator(plain_id)]
Number = Annotated[int, Field(ge=0, lt=2**62)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
Short = Annotated[str, Field(max_length=1000)]
_ADVICE = {
    "record_stability_info": ". It is for stable_reinforce, so set loss_fn to importance_sampling",
}


def as_object(content: bytes) -> dict[str, Any]:
    try:
        given = json.loads(content or b"{}")
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise UserError("the body is not a JSON object")
    return given


class Body(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_others(cls, given: Any) -> Any:
        for key in given.keys() - {*cls.model_fields, "type"} if isinstance(given, dict) else ():
            if given[key]:
                raise KeyProblem(key[:80], f"is not supported{_ADVICE.get(key, '')}")
        return given

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise UserError(": ".join(first_problem(error))) from None


class OptimizerConfig(Body):
    type: Annotated[str, Field(pattern="^adamw$")] = "adamw"


class LoraConfig(Body):
    rank: Token
    seed: Number | None = None
    train_unembed: bool = True
    train_mlp: bool = True
    train_attn: bool = True


class NewModel(Body):
    session_id: Id
    model_seq_id: Annotated[Number, Field(lt=10**6)]
    base_model: Short | None = None
    optimizer_config: OptimizerConfig | None = None
    #: It only describes the run to Tinker's own console.
    user_metadata: Any = None


class CreateModel(NewModel):
    lora_config: LoraConfig


class LoadWeights(NewModel):
    path: Short
    optimizer: bool


class InTurn(BaseModel):
    """What every request to a model has. It is read alone first, to use up a bad one's number."""

    model_config = ConfigDict(protected_namespaces=())
    model_id: ModelId
    seq_id: Number


class AdamParams(Body):
    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


class OptimStep(Body, InTurn):
    adam_params: AdamParams


class Save(Body, InTurn):
    path: Annotated[str, Field(pattern="^[^/]{1,200}$")] | None = None
    ttl_seconds: Annotated[Number, Field(gt=0)] | None = None
    overwrite: bool = False
    user_metadata: dict[str, str] | None = None
    sampling_session_seq_id: Number | None = None
    kind: str = "snapshot"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind != "snapshot":
            raise KeyProblem(
                "kind", "only snapshot is supported. Set inflight_weight_updates=False"
            )
        return self


class CreateSampler(Body):
    session_id: Id
    sampling_session_seq_id: Number
    base_model: Short | None = None
    model_path: Short | None = None


class Chunk(Body):
    tokens: list[Token]


class Prompt(Body):
    chunks: list[Chunk]


class SamplingParams(Body):
    max_tokens: Token | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    stop: Short | Annotated[list[Short] | list[Token], Field(max_length=64)] | None = None
    temperature: float = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = -1
    top_p: float = 1


class Sample(Body):
    num_samples: Annotated[int, Field(ge=1, le=1024)] = 1
    prompt: Prompt
    sampling_params: SamplingParams
    sampling_session_id: Short
    seq_id: Number
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Token | None = None
    topk_sample_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
