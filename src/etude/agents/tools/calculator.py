"""Arithmetic on a syntax tree, with numbers too small for any step to take long."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from etude.agents.tools.base import ToolError

_LONGEST = 2000  # characters
_BITS = 4096
_SIGNS = str.maketrans({"×": "*", "÷": "/", "\N{MINUS SIGN}": "-", "^": "**", "\n": " "})


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > _BITS:
        raise OverflowError
    return base**exponent


def _bounded(function: Callable[..., Any], most: int) -> Callable[..., Any]:
    """These take long if their last argument is large."""

    def call(*numbers: Any) -> Any:
        if numbers and abs(numbers[-1]) > most:
            raise OverflowError
        return function(*numbers)

    return call


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FROM_MATH = "sqrt exp log log2 log10 sin cos tan asin acos atan floor ceil gcd lcm"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    "abs": abs,
    "min": min,
    "max": max,
    "round": lambda x, *digits: _bounded(lambda *n: round(x, *n), 300)(*digits),
    "factorial": _bounded(math.factorial, 1000),
    "comb": lambda n, k: _bounded(lambda each: math.comb(each, k), 10**4)(n),
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def _value(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            pass
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op=sign) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(node.operand))
        case ast.BinOp(op=sign) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(node.left), _value(node.right))
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_value, node.args))
        case _:
            raise ToolError(
                f"'{ast.unparse(node)[:40]}' is not arithmetic. Use numbers, + - * / // % **, "
                "brackets and functions such as sqrt."
            )
    if isinstance(value, complex):
        raise ValueError
    if value.bit_length() > _BITS if isinstance(value, int) else not math.isfinite(value):
        raise OverflowError
    return value


async def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression, such as (2 + 3) * 4."""
    if len(expression) > _LONGEST:
        raise ToolError("the expression is too long.")
    try:
        tree = ast.parse(expression.translate(_SIGNS).strip().removesuffix("="), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ToolError("that is not an arithmetic expression, such as (2 + 3) * 4.") from None
    try:
        value = _value(tree.body)
    except ZeroDivisionError:
        raise ToolError("division by zero.") from None
    except OverflowError:
        raise ToolError("a number is too large.") from None
    except RecursionError:
        raise ToolError("the expression is too long.") from None
    except (ValueError, TypeError):
        raise ToolError("the result is not defined.") from None
    if isinstance(value, int) or (value.is_integer() and abs(value) < 2**53):
        return str(int(value))
    return f"{value:.15g}"  # so that 0.1 + 0.2 is 0.3
