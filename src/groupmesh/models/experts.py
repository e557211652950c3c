"""A mixture's experts: which of them the routers choose, and computing frozen ones on a CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from groupmesh.models.matmul import Matmul

_IMPLEMENTATION = "groupmesh_one_by_one"
_PRIME = 2_097_143


def expert_modules(model: Any) -> dict[str, Any]:
    """transformers keeps all of a layer's experts in one module, which has no linear layers."""
    modules = model.named_modules()
    return {n: m for n, m in modules if n.endswith(".experts") and hasattr(m, "num_experts")}


def expert_parameters(model: Any) -> int:
    return sum(p.numel() for module in expert_modules(model).values() for p in module.parameters())


@contextmanager
def recording_choices(experts: Sequence[Any]) -> Iterator[list[Tensor]]:
    """Yields a list that gains the chosen experts, [tokens, k], as each layer runs."""
    choices: list[Tensor] = []
    with ExitStack() as hooks:
        for module in experts:
            hook = module.register_forward_pre_hook(lambda _, given: choices.append(given[1]))
            hooks.enter_context(hook)
        yield choices


def routing_hashes(choices: Sequence[Tensor], positions: Tensor) -> Tensor:
    """Returns for each token a number above 0 for the set of experts that one layer chose.

    The layers take turns by position. So the share of hashes that differ estimates the share of
    routing decisions that do, from three bytes a token.
    """
    tokens = torch.arange(len(positions), device=positions.device)
    chosen = torch.stack(list(choices))[positions % len(choices), tokens]
    for _ in range(2):
        chosen = (chosen + 1) * 1_296_121_891 % 2**31
        chosen ^= chosen >> 13
    return chosen.sum(1) % _PRIME + 1


def compute_one_by_one(decoder: Any, matmul_for: Callable[[Tensor, Tensor | None], Matmul]) -> None:
    """Gives each expert its own matmuls, made from a matrix of [outputs, inputs] and its bias.
    transformers' grouped matmul is the faster on a GPU."""
    from transformers.integrations.moe import ExpertsInterface

    def matmuls(module: Any, name: str) -> list[Matmul]:
        matrices, biases = getattr(module, name).data, getattr(module, f"{name}_bias", None)
        return [
            matmul_for(matrix, None if biases is None else biases.data[n])
            for n, matrix in enumerate(matrices.mT if module.is_transposed else matrices)
        ]

    if modules := expert_modules(decoder).values():
        for module in modules:
            module.matmuls = matmuls(module, "gate_up_proj"), matmuls(module, "down_proj")
        ExpertsInterface.register(_IMPLEMENTATION, _one_by_one)
        decoder.set_experts_implementation(_IMPLEMENTATION)


def _one_by_one(module: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    experts, order = chosen.flatten().sort()
    counts, tokens = experts.bincount().tolist(), order // chosen.shape[1]

    def apply(matmuls: list[Matmul], rows: Tensor) -> Tensor:
        parts = zip(matmuls, rows.split(counts), strict=False)
        return torch.cat([matmul(own) for matmul, own in parts if len(own)])

    gate_up, down = module.matmuls
    outputs = apply(down, module._apply_gate(apply(gate_up, states.index_select(0, tokens))))
    weighted = outputs.float() * weights.flatten().index_select(0, order)[:, None]
    return weighted.new_zeros(states.shape).index_add_(0, tokens, weighted).to(states.dtype)
