"""Whether a model can be split as a config asks. It needs only the model's config."""

from importlib.metadata import version
from typing import Any

from packaging.version import Version

from groupmesh.errors import UserError
from groupmesh.models.architecture import attention_heads, is_tuned, recurrent_layers

_OLDEST_TRANSFORMERS = "5.27"


def can_split() -> bool:
    return Version(version("transformers")) >= Version(_OLDEST_TRANSFORMERS)


def check_parallelism(config: Any, tensor: int, experts: int, multimodal: bool) -> None:
    if tensor == experts == 1:
        return
    key = f"trainer.{'tensor' if tensor > 1 else 'expert'}_parallel"
    if not can_split():
        raise UserError(f"{key}: needs transformers {_OLDEST_TRANSFORMERS} or later")
    if multimodal or not is_tuned(config) or (tensor > 1 and recurrent_layers(config)):
        raise UserError(f"{key}: a {config.model_type} model takes only trainer.shard")
    if (key_heads := attention_heads(config)[1]) % tensor:
        raise UserError(f"{key}: must divide the model's {key_heads} key heads")
    text = config.get_text_config()
    count = getattr(text, "num_experts", 0) or getattr(text, "num_local_experts", 0)
    if experts > 1 and (not count or count % experts):
        raise UserError(f"trainer.expert_parallel: must divide the model's {count} experts")
