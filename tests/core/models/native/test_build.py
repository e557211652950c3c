import ctypes
import os
import subprocess
import sys

import pytest
import torch

from groupmesh.models.native import build


@pytest.fixture
def number_from(tmp_path, monkeypatch):
    """Loads as a new process would, and returns the library's number and the compilations."""
    compiler = tmp_path / "counting cc"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", f"'{compiler}'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def load(expression, **defined):
        build._built.cache_clear()
        (source := tmp_path / "own.c").write_text(f"void put(int *at) {{ *at = {expression}; }}")
        number = ctypes.c_int()
        build.load_library(source, {"put": "p"}, **defined).put(ctypes.byref(number))
        return number.value, (tmp_path / "calls").read_text().count(" -o ")

    return load


def test_it_compiles_again_only_when_something_differs(number_from):
    assert number_from("N", N=1) == (1, 1)
    assert number_from("N", N=1) == (1, 1)
    assert number_from("N", N=2) == (2, 2)
    assert number_from("N + 5", N=2) == (7, 3)
    assert number_from("N", N=1) == (1, 3)


def test_a_library_that_is_no_library_is_replaced(number_from, tmp_path):
    number_from("3")
    (kept,) = (tmp_path / "cache/groupmesh").iterdir()
    kept.write_bytes(b"")
    assert [number_from("3"), number_from("3")] == [(3, 2), (3, 2)]


def test_it_needs_no_cache(number_from, tmp_path):
    (tmp_path / "cache").touch()
    assert [number_from("3"), number_from("3")] == [(3, 1), (3, 2)]


def test_the_compilers_complaint_is_the_error(number_from):
    with pytest.raises(build.CompileError, match="no_such_name"):
        number_from("no_such_name")


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="no AVX2")
def test_without_a_compiler_torch_multiplies():
    code = """
import torch
from groupmesh.models.matmul import matmul, packed_matmul
x, w = torch.ones(2, 3), torch.ones(4, 3)
print(matmul(x, w).sum().item(), packed_matmul(w, None)(x).sum().item())
"""
    environment = os.environ | {"CC": "false", "ATEN_CPU_CAPABILITY": "avx2"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout == b"24.0 24.0\n"
    assert done.stderr.count(b"slower without a C compiler") == 1
