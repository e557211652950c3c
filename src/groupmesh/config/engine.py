"""The `engine` section."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from groupmesh.config.section import (
    Count,
    CountOrZero,
    KeyProblem,
    Positive,
    Section,
    Text,
    Url,
    absolute,
    as_list,
    check_name,
)

_SERVED = {"urls", "served_model", "api_key"}
_LOCAL = {"replicas", "max_requests", "probe", "share_gpu"}
_STARTED = {"command", "arguments", "gpu_share", "tensor_parallel", "expert_parallel"}
_KEYS_OF = {
    "builtin": _LOCAL | {"cache_mb", "prefix_cache_mb"},
    "vllm": _LOCAL | _SERVED | _STARTED,
    "openai": _SERVED,
}
_KEYS_OF["auto"] = (_KEYS_OF["builtin"] | _KEYS_OF["vllm"]) - _SERVED


class EngineSettings(Section):
    kind: Text = "auto"
    """`builtin`, `vllm`, `openai`, or your own class as `file.py:Class` or `module:Class`. `auto`
    is vLLM where it is installed and there is a GPU."""
    replicas: Annotated[Count, Field(le=256)] = 1
    """Engine processes behind the gateway. With `urls`, there is one for each."""
    max_requests: Count = 64
    """Sequences that one engine samples at once. Unset on a GPU: 256, or 512 above 40 GB."""
    probe: bool | None = None
    """Check each version's weights against the trainer's logprobs. Unset: on a shared mesh,
    and with any kind but `builtin`."""
    share_gpu: bool | None = None
    """Engines and the trainer take turns, and each leaves the GPU to the other. Unset: if they
    start on one GPU, unless the built-in engine fits beside the trainer."""
    cache_mb: Count = 2048
    """`builtin`: requests wait while the KV cache would pass this. A lone request always runs.
    Unset on a GPU: 40% of the engine's room beside its weights."""
    prefix_cache_mb: CountOrZero = 256
    """`builtin`: memory for the contexts of earlier requests. Unset on a GPU: 10% of that room."""
    command: Text = "vllm"
    """`vllm`: the program to start, which may be in another environment."""
    arguments: list[Text] = Field(default_factory=list)
    """`vllm`: further arguments of `vllm serve`."""
    gpu_share: Annotated[Positive, Field(le=1)] | None = None
    """`vllm`: its share of a GPU's memory. Unset: 0.9, or 0.8 in turns with ranks, or 0.5
    beside them, divided among the engines on it."""
    tensor_parallel: Annotated[Count, Field(le=64)] = 1
    """`vllm`: GPUs of each engine."""
    expert_parallel: bool = False
    """`vllm`: give each of those other experts, in place of a part of every expert."""
    urls: Annotated[list[Url], BeforeValidator(as_list)] = Field(default_factory=list)
    """`vllm`: servers that are running already. `openai`: the base URL, as a rule ending in /v1."""
    served_model: Text | None = None
    """The model's name on those servers. Unset: `model`."""
    api_key: Text | None = None
    """For those servers. `$NAME` reads it from the environment, and not from a file."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Constructor parameters of your own class."""

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        source, colon, name = self.kind.rpartition(":")
        if not colon:
            check_name("kind", self.kind, _KEYS_OF)
        elif source.endswith(".py"):
            self.kind = f"{absolute(source, info)}:{name}"
        if "/" in self.command:
            self.command = absolute(self.command, info)
        used = _KEYS_OF.get(self.kind, _LOCAL | {"options"}) | {"kind"}
        if self.urls:
            used -= {"replicas", *_STARTED}
        for key, field in type(self).model_fields.items():
            if key not in used and getattr(self, key) != field.get_default(
                call_default_factory=True
            ):
                why = "with `urls`" if self.urls and "urls" in used else f"by kind {self.kind!r}"
                raise KeyProblem(key, f"would be ignored {why}")
        if self.expert_parallel and self.tensor_parallel == 1:
            raise KeyProblem("expert_parallel", "would be ignored, because tensor_parallel is 1")
        if self.kind == "openai" and len(self.urls) != 1:
            raise KeyProblem("urls", "needs the chat server's one URL")
        return self
