"""Which runs a mesh's shared trainer can take."""

from groupmesh.config.schema import Config
from groupmesh.v1.adapters_pb2 import GetBaseModelResponse


def needs_own_trainer(config: Config, base: GetBaseModelResponse) -> str:
    """Returns the key for which the run needs a trainer to itself, or nothing if none does."""
    trainer, rollout = config.trainer, config.rollout
    reasons = {
        "trainer.shared": not trainer.shared,
        "trainer.lora": not trainer.lora or trainer.lora.rank > base.max_rank,
        "algorithm.plugins": config.algorithm.plugins,  # It runs no team's code.
        "vision.family": config.vision.family,
        "model": config.model != base.model,
        "dtype": config.dtype not in ("auto", base.dtype),
        "trainer.processes": trainer.processes * trainer.max_nodes > 1 or trainer.shard,
        "trainer.quantization": trainer.quantization,
        "rollout.response_length": rollout.prompt_length + rollout.response_length
        > base.max_tokens,
        # These keep one run for each process.
        "trackers": any(tracker.name != "tensorboard" for tracker in config.trackers),
    }
    return next((key for key, applies in reasons.items() if applies), "")
