"""Which experts a mixture's routers choose."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

_PRIME = 2_097_143


def expert_modules(model: Any) -> dict[str, Any]:
    """transformers keeps all of a layer's experts in one module, which has no linear layers."""
    modules = model.named_modules()
    return {n: m for n, m in modules if n.endswith(".experts") and hasattr(m, "num_experts")}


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
