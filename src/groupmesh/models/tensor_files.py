"""Safetensors files, read and written a tensor at a time.

The library's own calls hold the GIL for a whole file, which looks like a freeze, and cannot read a
part of an object in a store. A tensor here may be a piece of a larger one: the header's metadata
then has its `offsets`.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from groupmesh.errors import GroupmeshError
from groupmesh.formats import object_store

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.half, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LARGEST_HEADER = 10**8
Offsets = Sequence[int]


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], offsets: Mapping[str, Offsets] | None = None
) -> str:
    """Writes tensors that are on the host, and returns the file's SHA-256."""
    notes = {"format": "pt"} | ({"offsets": json.dumps(offsets)} if offsets else {})
    header: dict[str, object] = {"__metadata__": notes}
    names, end = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0
    for name in names:
        x = tensors[name]
        span = [end, end := end + x.nbytes]
        header[name] = {"dtype": _NAMES[x.dtype], "shape": list(x.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text

    def feed(take: Callable[[bytes | memoryview], object]) -> None:
        take(start)
        for name in names:
            take(_bytes_of(tensors[name].detach().contiguous()))

    # Hashing takes as long as writing, and engines wait for both.
    with path.open("wb") as file, ThreadPoolExecutor(1) as beside:
        hashing = beside.submit(feed, (digest := hashlib.sha256()).update)
        feed(file.write)
    hashing.result()
    return digest.hexdigest()


class _Piece(NamedTuple):
    file: "_File"
    start: int
    dtype: torch.dtype
    shape: Sequence[int]
    offsets: Offsets


class _File:
    def __init__(self, path: Path) -> None:
        # Once it is open, it may be deleted.
        is_remote = object_store.key_of(path) and not path.exists()
        self.path, self._opened = path, None if is_remote else path.open("rb")

    def __del__(self) -> None:
        if opened := getattr(self, "_opened", None):
            opened.close()

    def fill(self, target: memoryview, start: int) -> None:
        if not self._opened:
            target[:] = object_store.read_range(self.path, start, start + len(target))
            return
        self._opened.seek(start)
        if self._opened.readinto(target) != len(target):
            raise GroupmeshError(f"{self.path} is cut short")

    def read(self, start: int, count: int) -> bytearray:
        self.fill(memoryview(content := bytearray(count)), start)
        return content


class TensorFiles(Mapping[str, Tensor]):
    """Reads each tensor when it is asked for. Pieces without offsets are its rows, in order."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._pieces: dict[str, list[_Piece]] = defaultdict(list)
        for file in map(_File, paths):
            if (size := int.from_bytes(file.read(0, 8), "little")) > _LARGEST_HEADER:
                raise GroupmeshError(f"{file.path} is not a safetensors file")
            header = json.loads(file.read(8, size))
            placed = json.loads((header.pop("__metadata__", None) or {}).get("offsets", "{}"))
            for name, entry in header.items():
                earlier, shape = self._pieces[name], entry["shape"]
                rows = sum(piece.shape[0] for piece in earlier if shape)
                offsets = placed.get(name, [rows, *[0] * len(shape)][: len(shape)])
                start = 8 + size + entry["data_offsets"][0]
                if shape or not earlier:
                    earlier.append(_Piece(file, start, _DTYPES[entry["dtype"]], shape, offsets))
        self._pieces = dict(self._pieces)

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __getitem__(self, name: str) -> Tensor:
        first, *others = self._pieces[name]
        if not others:
            return _rows(first, 0, first.shape[0] if first.shape else 1)
        whole = torch.empty(self.shape(name), dtype=first.dtype)
        self.read_into(whole, name, [0] * whole.ndim)
        return whole

    def shape(self, name: str) -> torch.Size:
        ends = ([*map(sum, zip(p.offsets, p.shape, strict=True))] for p in self._pieces[name])
        return torch.Size(map(max, zip(*ends, strict=True)))

    def read_into(self, target: Tensor, name: str, offsets: Offsets) -> None:
        """Fills `target` with the part of a tensor that begins at the offsets."""
        if not target.ndim:
            target.copy_(self[name])
            return
        filled = 0
        for piece in self._pieces[name]:
            bounds = zip(offsets, target.shape, piece.offsets, piece.shape, strict=True)
            spans = [(max(a, b), min(a + m, b + n)) for a, m, b, n in bounds]
            if all(start < end for start, end in spans):
                source, place = _relative(spans, piece.offsets), _relative(spans, offsets)
                rows = _rows(piece, source[0].start, source[0].stop)
                target[place] = part = rows[(slice(None), *source[1:])]
                filled += part.numel()
        if filled != target.numel():
            raise GroupmeshError(f"{self._pieces[name][0].file.path.parent} lacks a part of {name}")


def _relative(spans: Sequence[tuple[int, int]], offsets: Offsets) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(spans, offsets, strict=True))


def _rows(piece: _Piece, start: int, end: int) -> Tensor:
    shape = [end - start, *piece.shape[1:]] if piece.shape else []
    rows = torch.empty(shape, dtype=piece.dtype, device="cpu")
    if rows.numel():
        skipped = start * math.prod(piece.shape[1:]) * rows.itemsize
        piece.file.fill(_bytes_of(rows), piece.start + skipped)
    return rows


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")
