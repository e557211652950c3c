"""Linear attention over a pack: each prompt once, and then each answer from its prompt's state."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import embedding

from groupmesh.models.linear_attention import DeltaInputs, delta_rule

_Indices = tuple[int, ...]
# Up to so many positions, one more call costs more than padding does.
_SMALL_BATCH = 512


class TreeRecurrence:
    def __init__(
        self, paths: Sequence[tuple[list[int], int]], tokens: int, device: torch.device
    ) -> None:
        """Takes each branch's indices in the pack, with the length of its prompt."""
        parents = [tokens] * (tokens + 1)  # The last index is a token of zeros, which pads.
        answers: dict[tuple[_Indices, _Indices], None] = {}
        for indices, length in paths:
            answers[tuple(indices[:length]), tuple(indices[length:])] = None
            for parent, index in pairwise(indices):
                parents[index] = parent
        self._parents = torch.tensor(parents, device=device)
        prompts = _similar([(prompt, prompt) for prompt in dict.fromkeys(p for p, _ in answers)])
        number = {p: n for n, (p, _) in enumerate(pair for run in prompts for pair in run)}
        # For each call, its tokens' indices [sequences, longest], and any prompts that they follow.
        self._calls: list[tuple[Tensor, Tensor | None]] = []
        outputs: list[int] = []
        for n, run in enumerate([*prompts, *_similar([pair for pair in answers if pair[1]])]):
            rows = [own + (tokens,) * (len(run[0][1]) - len(own)) for _, own in run]
            after = None if n < len(prompts) else [number[prompt] for prompt, _ in run]
            follows = None if after is None else torch.tensor(after, device=device)
            self._calls.append((torch.tensor(rows, device=device), follows))
            outputs += [index for row in rows for index in row]
        place_of = {index: place for place, index in enumerate(outputs)}
        self._outputs = torch.tensor([place_of[index] for index in range(tokens)], device=device)

    def convolve(self, layer: int, inputs: Tensor, taps: Tensor) -> Tensor:
        padded, earlier, output = _with_zeros(inputs), self._parents[:-1], inputs * taps[-1]
        for tap in reversed(taps[:-1].unbind()):
            output = output.addcmul(padded.index_select(0, earlier), tap)
            earlier = self._parents[earlier]
        return output

    def scan(self, layer: int, inputs: DeltaInputs) -> Tensor:
        padded, outputs = [_with_zeros(part).flatten(1) for part in inputs], []
        of_prompts: list[Tensor] = []
        for indices, follows in self._calls:
            own = (
                embedding(indices, table).view(*indices.shape, *part.shape[1:])
                for table, part in zip(padded, inputs, strict=True)
            )
            start = None if follows is None else torch.cat(of_prompts).index_select(0, follows)
            output, state = delta_rule(DeltaInputs(*own), start)
            outputs.append(output.flatten(0, 1))
            of_prompts += [state] if follows is None else []
        return torch.cat(outputs).index_select(0, self._outputs)


def _with_zeros(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])


def _similar(pairs: list[tuple[_Indices, _Indices]]) -> list[list[tuple[_Indices, _Indices]]]:
    """Returns runs, longest first, in which padding the second of each adds at most half."""
    runs: list[list[tuple[_Indices, _Indices]]] = []
    work = 0
    for pair in sorted(pairs, key=lambda pair: -len(pair[1])):
        work += len(pair[1])
        if not runs or (len(runs[-1]) + 1) * len(runs[-1][0][1]) > max(1.5 * work, _SMALL_BATCH):
            runs.append([])
            work = len(pair[1])
        runs[-1].append(pair)
    return runs
