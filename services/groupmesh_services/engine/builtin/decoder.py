"""What the tuned runner needs of a model's layers. They compute tokens that lie end to end."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupmesh.errors import GroupmeshError
from groupmesh.models.architecture import attention_heads, recurrent_layers
from groupmesh.models.cuda import passes_check, to_device
from groupmesh.models.linear_attention import Recurrence
from groupmesh.models.matmul import packed_matmul
from groupmesh.models.native import pointwise
from groupmesh.models.native.build import CompileError
from groupmesh.models.weights import OUTPUT_LAYER, Adapter, Weights
from groupmesh.process.entry import warn_user
from groupmesh_services.engine.builtin.kernels import Kernels
from groupmesh_services.engine.builtin.kv_cache import KVCache
from groupmesh_services.engine.builtin.operations import Adapt, Attention, Heads, Operations
from groupmesh_services.engine.builtin.triton_operations import TritonOperations, compare_with_torch

# The names and output widths of layers that are computed as one.
Layers = tuple[tuple[str, int], ...]
_SERIALS = itertools.count()


@dataclass(frozen=True, eq=False)
class FusedAdapter:
    """A LoRA adapter whose factors are fused in the same way as the projections."""

    fused: dict[Layers, Adapt]
    #: Equal for adapters whose factors have the same names and shapes.
    layout: Hashable
    serial: int


# Each adapter, with the indices of the tokens that it applies to.
Adapted = Sequence[tuple[FusedAdapter, Tensor]]


class Step(NamedTuple):
    """A decoding step's inputs. Rows that have not yet diverged share one computed token."""

    # For each computed token:
    tokens: Sequence[int]
    positions: Sequence[int]
    adapters: Sequence[FusedAdapter | None]
    # For each row:
    suffixes: KVCache
    prefixes: KVCache
    prefix_of: Sequence[int]
    source_of: Sequence[int]
    recurrence: Recurrence | None = None


class Batch(NamedTuple):
    """How the tokens of one pass belong together."""

    attend: Attention
    adapted: Adapted
    recurrence: Recurrence | None = None


def fastest_operations(heads: Heads, dtype: torch.dtype, device: torch.device) -> Operations:
    if device.type == "cuda":
        if passes_check(TritonOperations.name, partial(compare_with_torch, heads, dtype, device)):
            return TritonOperations(heads)
    elif dtype in pointwise.DTYPES:
        try:
            return Kernels(heads, dtype)
        except CompileError as error:
            warn_user(f"sampling is slower without a C compiler that has OpenMP: {error}")
    return Operations(heads)


class Linear:
    """Several linear layers that have the same input, computed as one matmul."""

    def __init__(self, weights: Weights, device: torch.device, *names: str) -> None:
        biases = [weights[f"{name}.bias"] for name in names if f"{name}.bias" in weights]
        matrices = [weights[f"{name}.weight"].to(device) for name in names]
        self.layers: Layers = tuple(zip(names, map(len, matrices), strict=True))
        self._matmul = packed_matmul(
            torch.cat(matrices) if len(matrices) > 1 else matrices[0],
            torch.cat(biases).to(device) if biases else None,
        )

    def __call__(self, x: Tensor, adapted: Adapted = ()) -> Tensor:
        y = self._matmul(x)
        for adapter, places in adapted:
            if adapt := adapter.fused.get(self.layers):
                adapt(y, x, places)
        return y


class Decoder(ABC):
    #: Those of its layers. It has none while it is not loaded.
    linears: list[Linear]
    #: True if a step has no state beside its inputs, so that a CUDA graph can replay it.
    suits_graphs = True
    has_experts = False
    #: If so, the `routing_hashes` of the last pass.
    routing: Tensor | None = None

    def __init__(self, model: Any, device: torch.device, axes: int = 1) -> None:
        self.config, self._language = model.config.get_text_config(), model.get_decoder()
        self._name = next(name for name, part in model.named_modules() if part is self._language)
        self.device, self.axes, self.linears = device, axes, []
        self._cached_layers = self.config.num_hidden_layers - len(recurrent_layers(self.config))
        self.embedding_name = f"{self._name}.embed_tokens.weight"
        self._heads = Heads(*attention_heads(self.config))
        self.operations = fastest_operations(self._heads, model.dtype, device)

    def load(self, weights: Weights) -> None:
        """Copies the weights to the device."""
        self.embedding = weights[self.embedding_name].to(self.device)
        head = weights if OUTPUT_LAYER in weights else {OUTPUT_LAYER: self.embedding}
        self._head = Linear(head, self.device, "lm_head")

    def unload(self) -> None:
        self.linears, self.routing = [], None
        for name in ("embedding", "_head"):
            vars(self).pop(name, None)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens)

    @abstractmethod
    def hidden(self, x: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        """Runs the layers on embeddings, which it may overwrite, at positions [axes, tokens]."""

    def logits(self, hidden: Tensor, adapted: Adapted = ()) -> Tensor:
        return self._head(hidden, adapted)

    def fuse(self, adapter: Adapter) -> FusedAdapter:
        left = dict(adapter.to(self.device, torch.float32).factors)
        layout = frozenset((name, down.shape) for name, (_, down) in left.items())
        fused = {}
        for linear in (*self.linears, self._head):
            layers = [(width, left.pop(f"{name}.weight", None)) for name, width in linear.layers]
            if any(factors for _, factors in layers):
                fused[linear.layers] = self.operations.for_adapter(
                    layers, adapter.scale, self.embedding
                )
        if left:
            raise GroupmeshError(f"the engine cannot adapt {next(iter(left))}")
        return FusedAdapter(fused, layout, next(_SERIALS))

    def places_of(self, adapters: Sequence[FusedAdapter | None]) -> Adapted:
        """Pairs each adapter with the indices of its tokens, given each token's adapter."""
        return [
            (
                adapter,
                to_device([n for n, its in enumerate(adapters) if its is adapter], self.device),
            )
            for adapter in filter(None, dict.fromkeys(adapters))
        ]

    def empty_span(self, length: int) -> Tensor:
        _, heads, width = self._heads
        return self.embedding.new_empty(2 * self._cached_layers, heads, length, width)

    def step(self, step: Step) -> Tensor:
        """Extends each row's suffix, and returns the logits that follow each computed token."""
        attend = self.operations.for_step(
            step.suffixes, step.prefixes, step.prefix_of, step.source_of
        )
        tokens, positions = to_device([step.tokens, step.positions], self.device)
        batch = Batch(attend, self.places_of(step.adapters), step.recurrence)
        return self.next_logits(tokens, positions, batch)

    def next_logits(self, tokens: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        hidden = self.hidden(self.embed(tokens), positions.expand(self.axes, -1), batch)
        return self.logits(hidden, batch.adapted)
