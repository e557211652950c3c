"""Tells a rank that waits in a collective from one that is at work, however slowly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ticks = 0
_waiting = 0


def tick(*unused: object) -> None:
    global _ticks
    _ticks += 1


@contextmanager
def among_collectives() -> Iterator[None]:
    """Within this, only a `tick` counts as progress. All time outside it does."""
    global _waiting
    _waiting += 1
    tick()
    try:
        yield
    finally:
        _waiting -= 1
        tick()


def tick_with(layer: Any) -> None:
    """Makes each pass through a layer a tick, forward and backward."""

    def after(module: object, inputs: object, output: Any) -> None:
        tick()
        if (states := output[0] if isinstance(output, tuple) else output).requires_grad:
            states.register_hook(tick)

    layer.register_forward_hook(after)


def sign_of_progress() -> int:
    """Returns a number that stays the same only while this rank waits for others."""
    if not _waiting:
        tick()
    return _ticks
