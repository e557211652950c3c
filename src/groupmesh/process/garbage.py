"""Python's garbage collector, as the command and every service set it."""

import gc

_LARGE_BYTES, _BYTES_BETWEEN_COLLECTIONS = 2**18, 2**25
_received = 0


def collect_rarely() -> None:
    """Makes garbage collection rarer. At Python's own rate it adds a tenth to the large imports."""
    gc.set_threshold(50_000)


def note_request(size: int) -> None:
    """Collects after enough large requests. One that was refused stays in a reference cycle
    with its exception, and the collector counts objects, which says nothing of their size."""
    global _received
    _received += size * (size > _LARGE_BYTES)
    if _received > _BYTES_BETWEEN_COLLECTIONS:
        _received = 0
        gc.collect()
