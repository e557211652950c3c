import random
import shutil
from fractions import Fraction

import pytest

from groupmesh.config.tools import PythonOptions
from groupmesh.errors import UserError
from groupmesh.tools.calculator import calculator
from groupmesh.tools.python import python_tool
from groupmesh.tools.tool import ToolFailed


async def test_the_calculator_is_exact():
    chance = random.Random(0)
    for _ in range(300):
        a, b, c = (chance.randint(-(10**20), 10**20) for _ in range(3))
        assert await calculator(f"({a} + {b}) * {c}") == str((a + b) * c)
        assert abs(Fraction(await calculator(f"{a} / {b}")) - Fraction(a, b)) < 1e-10
    for expression, result in {
        "0.1 + 0.2": "0.3",
        "2^10": "1024",
        "sqrt(16) \u00d7 3": "12",
    }.items():
        assert await calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        "1/0",
        "__import__('os')",
        "'a' * 9",
        "(" * 400,
        "-" * 900,
        "(-1)**0.5",
        "1e999",
        "",
    ],
)
async def test_the_calculator_refuses_all_else(expression):
    with pytest.raises(ToolFailed):
        await calculator(expression)


async def test_python_runs_in_a_sandbox_with_limits(tmp_path):
    python = python_tool(PythonOptions(seconds=2, memory_mb=256))
    assert await python("print('潮')\n6 * 7") == "潮\n42"
    assert await python("import socket; [name for _, name in socket.if_nameindex()]") == "['lo']"
    (tmp_path / "mine").write_text("secret")
    for code, reason in [
        (f"open({str(tmp_path / 'mine')!r})", "FileNotFoundError"),
        ("bytearray(2**30)", "MemoryError"),
        ("while True: pass", "more than 2 s"),
    ]:
        with pytest.raises(ToolFailed, match=reason):
            await python(code)


def test_without_bubblewrap_python_refuses_to_run(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(UserError, match="bubblewrap"):
        python_tool(PythonOptions())
