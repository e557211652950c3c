"""Finds the token mask under which each target was sampled, by following its grammar again."""

from collections.abc import Sequence
from typing import cast

from groupmesh.models.grammars import Grammars
from groupmesh_trainer.data.sample import Branch


def target_masks(
    branches: Sequence[Branch], grammars: Grammars
) -> tuple[list[bytes | None], list[int]]:
    """Returns the distinct masks, and for each target the index of its own. The first is None."""
    distinct: dict[bytes | None, int] = {None: 0}
    indices = []
    for branch in branches:
        masks: dict[int, bytes] = {}
        for grammar, start, end in branch.constraints:
            tokens = cast(Sequence[int], branch.tokens[start:end])  # No patch is ever sampled.
            masks.update(enumerate(grammars.masks(grammar, tokens), start))
        indices += [distinct.setdefault(masks.get(n), len(distinct)) for n in branch.targets]
    return list(distinct), indices
