"""Applies a grammar's token masks to logits. They reach the device as one bit for each token."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from groupmesh.models.cuda import to_device

# It is finite, so that a probability of 0 times its logprob is 0.
_RULED_OUT = -1e30


def stack_masks(masks: Sequence[bytes | None], vocabulary: int, device: torch.device) -> Tensor:
    """Returns a row of bytes for each mask. None allows all, and no mask allows an id that the
    model has and the tokenizer lacks."""
    width = -(-vocabulary // 8)
    rows = (b"\xff" * width if m is None else m[:width].ljust(width, b"\0") for m in masks)
    return to_device(np.frombuffer(bytearray().join(rows), np.uint8).reshape(-1, width), device)


def logit_bias(masks: Tensor, vocabulary: int) -> Tensor:
    """Returns what to add to each row of logits."""
    biases = torch.nn.functional.embedding(masks.int(), _biases_of_bytes(masks.device))
    return biases.flatten(1)[:, :vocabulary]


@cache
def _biases_of_bytes(device: torch.device) -> Tensor:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.tensor(np.where(bits, 0, _RULED_OUT), dtype=torch.float32, device=device)
