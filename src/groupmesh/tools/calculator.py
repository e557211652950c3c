"""The `calculator` tool: exact arithmetic, with no way to run code or to take long."""

import ast
import math
import operator
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from groupmesh.tools.tool import ToolFailed

_MAX_CHARACTERS = 1000
_MAX_BITS = 10_000
_SPELLINGS = str.maketrans({"^": "**", "\u00d7": "*", "\u00f7": "/", "\u2212": "-"})
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": lambda x, digits=0: round(x, max(-100, min(int(digits), 100))),
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "floor", "ceil")},
}


def _power(base: Fraction, exponent: Fraction) -> Any:
    if _bits(base) * abs(exponent) > 2 * _MAX_BITS:
        raise OverflowError
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


async def calculator(expression: str) -> str:
    """Works out an arithmetic expression."""
    if len(expression) > _MAX_CHARACTERS:
        raise ToolFailed(f"the expression is longer than {_MAX_CHARACTERS} characters")
    try:
        value = _value(ast.parse(expression.translate(_SPELLINGS).strip(), mode="eval").body)
    except ZeroDivisionError:
        raise ToolFailed("division by zero") from None
    except OverflowError:
        raise ToolFailed("a number is too large") from None
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        raise ToolFailed("not arithmetic. Use numbers, + - * / % ** and brackets") from None
    if value.denominator == 1:
        return str(value.numerator)
    digits = Context(prec=12 + len(str(abs(int(value)))))
    return f"{digits.divide(Decimal(value.numerator), value.denominator).normalize(digits):f}"


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            result: Any = repr(number)  # So that 0.1 is a tenth.
        case ast.BinOp():
            result = _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
        case ast.UnaryOp():
            result = _OPERATORS[type(node.op)](_value(node.operand))
        case ast.Call(func=ast.Name(id=name), keywords=[]):
            result = _FUNCTIONS[name](*map(_value, node.args))
        case _:
            raise ValueError
    if _bits(exact := Fraction(result)) > _MAX_BITS:
        raise OverflowError
    return exact
