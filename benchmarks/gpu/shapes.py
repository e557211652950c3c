"""The shapes of the models, and the least work that a step on one of them takes."""

from dataclasses import dataclass, replace

_BFLOAT16_BYTES = 2


@dataclass(frozen=True)
class Shape:
    model_type: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    tied: bool

    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """Returns the outputs and inputs of each in one decoder layer."""
        hidden, inner = self.hidden, self.intermediate
        queries, keys = self.heads * self.head_width, self.key_heads * self.head_width
        return {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }

    @property
    def decoder_weights(self) -> int:
        return self.layers * sum(rows * columns for rows, columns in self.linear_layers().values())

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def weights(self) -> int:
        """Those of all matrices. Norms and biases are too few to count."""
        return self.decoder_weights + self.head_weights * (1 if self.tied else 2)

    def adapter_weights(self, rank: int) -> int:
        return self.layers * rank * sum(map(sum, self.linear_layers().values()))

    def lora_update_flops(self, rank: int, prompt: int, samples: int, response: int) -> int:
        """Counts the operations that one group's update cannot do without.

        A frozen matrix has no gradient of its own, so a weight costs 4 for each token and not 6.
        The prompt counts once, attention counts only what is not masked, the output layer counts
        only where a token was sampled, and nothing counts twice for being recomputed.
        """
        read = response - 1  # The last token is predicted, and never read.
        tokens = prompt + samples * read
        pairs = prompt * (prompt + 1) // 2 + samples * (read * prompt + read * (read + 1) // 2)
        return (
            tokens * (4 * self.decoder_weights + 6 * self.adapter_weights(rank))
            + samples * response * 4 * self.head_weights
            + pairs * 12 * self.layers * self.heads * self.head_width
        )

    def decode_bytes(self, rank: int, sequences: int, context: float) -> float:
        """Counts what the next token of every sequence has to read: each matrix once, except the
        embedding, and each sequence's KV cache. A `rank` of 0 is no adapter."""
        cached = sequences * context * self.layers * 2 * self.key_heads * self.head_width
        matrices = self.decoder_weights + self.head_weights + self.adapter_weights(rank)
        return (matrices + cached) * _BFLOAT16_BYTES


_SMALL = {"layers": 2, "hidden": 256, "intermediate": 512, "vocabulary": 2048}
_QWEN_25 = Shape("qwen2", 24, 896, 4864, 14, 2, 64, 151_936, tied=True)
_QWEN_3 = Shape("qwen3", 36, 4096, 12_288, 32, 8, 128, 151_936, tied=False)
SHAPES = {
    "0.5b": _QWEN_25,
    "8b": _QWEN_3,
    # A rehearsal has these in their place.
    "0.5b-small": replace(_QWEN_25, **_SMALL, heads=4),
    "8b-small": replace(_QWEN_3, **_SMALL, heads=4, key_heads=1),
    # It learns on either device, so the rehearsal shows what to expect of the GPU.
    "learner": Shape("qwen3", 2, 128, 256, 2, 1, 64, 512, tied=False),
    # Tensor parallelism gives each rank a key head.
    "split-learner": Shape("qwen3", 2, 128, 256, 2, 2, 64, 512, tied=False),
}
