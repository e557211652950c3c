"""Which slots a step may take. A run's progress is its step and the slots it has passed over."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from groupmesh.config import Config


@dataclass(frozen=True)
class Progress:
    """All slots below the highest one trained are trained too, except those `passed_over`."""

    config: Config
    step: int
    passed_over: Sequence[int] = ()

    @property
    def frontier(self) -> int:
        """Returns the slot from which none has been trained."""
        return self._slots_through(self.step) + len(self.passed_over)

    def open(self) -> tuple[Sequence[int], range]:
        """Returns the slots that this step's weights may sample: old ones, and then the rest."""
        # Rows do not go stale, so the next step's are tokenized during the update.
        ahead = self.config.rollout.max_staleness + self.config.algorithm.is_supervised
        count = self._slots_through(self.step + 1 + ahead) - self._slots_through(self.step)
        old = self.passed_over[:count]
        return old, range(self.frontier, self.frontier + count - len(old))

    def candidates(self) -> tuple[list[int], int]:
        """Returns the slots that the next step may take, and how many of the first it must."""
        rollout = self.config.rollout
        slots, size = list(itertools.chain(*self.open())), rollout.prompts_per_step
        if rollout.take == "in_order":
            return slots[:size], size
        # A slot opens `max_staleness` steps before its place in the order.
        last_due = self.step - (rollout.straggler_staleness - rollout.max_staleness)
        return slots, min(sum(slot // size <= last_due for slot in slots), size)

    def after(self, taken: Sequence[int]) -> "Progress":
        known = itertools.chain(self.passed_over, range(self.frontier, max(taken)))
        return Progress(self.config, self.step + 1, sorted(set(known) - set(taken)))

    @property
    def oldest_weights(self) -> int:
        """Returns the first step whose weights an open slot may have been given."""
        lowest = min(self.passed_over, default=self.frontier)
        rollout = self.config.rollout
        return min(lowest // rollout.prompts_per_step, self.step) - rollout.max_staleness

    def _slots_through(self, step: int) -> int:
        return min(step, self.config.trainer.steps) * self.config.rollout.prompts_per_step
