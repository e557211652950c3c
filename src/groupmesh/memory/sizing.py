"""The sizes that bound the memory of the trainer and the engine, and that the estimate reads."""

import math

from groupmesh.config import Config
from groupmesh.config.engine import EngineSettings
from groupmesh.memory.machine import Machine
from groupmesh.memory.shape import ModelShape
from groupmesh.process.hardware import engine_gpus, engine_kind, gpus_are_crowded, shares_gpu

#: Bounds a prefill's activations, and how long it holds up the rows that are running.
PREFILL_TOKENS = 2048
#: The engine computes the logits of this many prompt tokens at once.
SCORED_ROWS = 256
#: Beyond this many logits, the backward pass computes them again in place of keeping them.
KEPT_LOGITS = 2**26
#: Up to here, keeping attention's weights for the gradient about doubles a layer's memory.
MOST_KEPT_KEYS = 1152
_CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
_SIZED_FROM_THE_CARD = {"max_requests", "cache_mb", "prefix_cache_mb"}
# Every micro-batch computes its prompts again. A GPU's budget is for half precision.
_CPU_TOKENS_BEYOND_PROMPT, _GPU_TOKENS_BEYOND_PROMPT = 1024, 8192
# Of the room beside the weights. The KV cache needs twice its share for a moment, as it grows.
_CACHE_SHARES = {"cache_mb": 0.4, "prefix_cache_mb": 0.1}
_LEAST_CACHE_MB = 64


def default_micro_batch_tokens(longest_prompt: int, device: str, item_bytes: int) -> int:
    on_gpu = _GPU_TOKENS_BEYOND_PROMPT * 2 // item_bytes
    return longest_prompt + (_CPU_TOKENS_BEYOND_PROMPT if device == "cpu" else on_gpu)


def logit_rows(vocabulary: int, device: str) -> int:
    """Returns how many tokens' logits the trainer computes at once."""
    return max(_CHUNK_LOGITS[device] // vocabulary, 128)


def unset_limits(settings: EngineSettings) -> set[str]:
    """Returns the keys that `size_engine` may set. Their defaults in the config suit a CPU."""
    return _SIZED_FROM_THE_CARD - settings.model_fields_set


def engine_share(config: Config, gpus: int) -> float:
    """Returns the share of a GPU that one engine may fill. One that sleeps for the trainer leaves
    room for the trainer's CUDA context, and for the tensor that a checkpoint is reading."""
    settings = config.engine
    beside_ranks = settings.share_gpu is None and gpus_are_crowded(config, gpus)
    share = 0.8 if shares_gpu(config, gpus) else 0.5 if beside_ranks else 0.9
    return settings.gpu_share or share / math.ceil(engine_gpus(config) / (gpus or 1))


def size_engine(config: Config, shape: ModelShape, machine: Machine, room: float) -> None:
    """Sets the limits that the user has not, for an engine that may fill `room` bytes of a GPU."""
    settings = config.engine
    limits = {"max_requests": 512 if machine.capacity > 4e10 else 256}
    if engine_kind(settings, machine.gpus) == "builtin":
        spare = room - shape.parameters * machine.item_bytes(config.dtype)
        for key, share in _CACHE_SHARES.items():
            limits[key] = max(int(share * spare) >> 20, _LEAST_CACHE_MB)
    for key in unset_limits(settings) & limits.keys():
        setattr(settings, key, limits[key])
