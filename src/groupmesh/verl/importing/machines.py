"""Maps verl's keys for GPUs, parallelism and offloading."""

import math

from groupmesh.verl.importing.draft import Draft
from groupmesh.verl.importing.keys import ACTOR, MODEL, ROLLOUT


def map_machines(draft: Draft) -> None:
    gpus, nodes = draft.count("trainer.n_gpus_per_node", 1), draft.count("trainer.nnodes", 1)
    draft.copy("trainer.n_gpus_per_node", "trainer.processes")
    _engine_parallelism(draft, gpus)
    if nodes > 1:
        here = "`train` starts them all on one machine, and a shared mesh spreads them"
        draft.set("trainer.max_nodes", nodes, "trainer.nnodes", remark=here)
    draft.judge("unnecessary", "one node is the default", "trainer.nnodes")
    if gpus * nodes > 1:
        draft.set("trainer.shard", True)
        _trainer_parallelism(draft, gpus * nodes)
    _offloading(draft)
    draft.copy(f"{ROLLOUT}.gpu_memory_utilization", "engine.gpu_share")
    draft.copy(f"{ROLLOUT}.max_num_seqs", "engine.max_requests")


def _engine_parallelism(draft: Draft, gpus: int) -> None:
    tensor, experts = f"{ROLLOUT}.tensor_model_parallel_size", f"{ROLLOUT}.expert_parallel_size"
    size = draft.count(tensor, 1)
    if size > 1:
        draft.set("engine.tensor_parallel", size, tensor)
        if draft.count(experts, 1) > 1:
            remark = "Experts are split among each engine's GPUs"
            draft.set("engine.expert_parallel", True, experts, remark=remark)
    if gpus >= 2 * (size or 1):
        draft.set("engine.replicas", gpus // (size or 1), f"{ROLLOUT}.data_parallel_size")


def _trainer_parallelism(draft: Draft, ranks: int) -> None:
    tensor, experts = (
        f"{ACTOR}.megatron.{kind}_model_parallel_size" for kind in ("tensor", "expert")
    )
    if (size := draft.count(tensor, 1)) > 1:
        draft.set("trainer.tensor_parallel", size, tensor)
    if (split := draft.count(experts, 1)) > 1:
        draft.set("trainer.expert_parallel", math.lcm(split, size or 1), experts)
    if 0 < draft.count(copy := f"{ACTOR}.fsdp_config.fsdp_size") < ranks:
        draft.copy(copy, "trainer.shard_size")


def _offloading(draft: Draft) -> None:
    """verl offloads the trainer while the engine samples, which is taking turns on a GPU."""
    keys = [
        key for key in draft.under(ACTOR) if key.endswith("_offload") and draft.get(key) is True
    ]
    if keys:
        draft.set("engine.share_gpu", True, *keys)
    if draft.get(activations := f"{MODEL}.enable_activation_offload") is True:
        remark = "Activations are computed again, and not offloaded"
        draft.set("trainer.gradient_checkpointing", True, activations, remark=remark)
