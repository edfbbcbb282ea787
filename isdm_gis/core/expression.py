"""Arithmetic on named arrays. Users' text is parsed and walked, and never run as code."""

import ast
import re
import sys
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from isdm_gis.core.errors import InputError, format_names

MAX_LENGTH = 500


def _propagate_nan(operation: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, operation(a, b))


def _where(condition: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(condition), np.nan, np.where(condition != 0, if_true, if_false))


OPERATORS: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: _propagate_nan(np.power),
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: _propagate_nan(np.less),
    ast.LtE: _propagate_nan(np.less_equal),
    ast.Gt: _propagate_nan(np.greater),
    ast.GtE: _propagate_nan(np.greater_equal),
    ast.Eq: _propagate_nan(np.equal),
    ast.NotEq: _propagate_nan(np.not_equal),
    ast.And: _propagate_nan(np.logical_and),
    ast.Or: _propagate_nan(np.logical_or),
}
# Each function with its number of arguments.
FUNCTIONS: dict[str, tuple[Callable[..., np.ndarray], int]] = {
    **{
        name: (getattr(np, name), 1)
        for name in ("abs", "sqrt", "exp", "log", "log10", "log1p", "sin", "cos", "tan", "radians")
    },
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "where": (_where, 3),
}


def parse_syntax(text: str) -> ast.expr:
    """Parse text in which ^ is a power and `back quotes` hold a name with odd characters."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"'{text[:40]}...' is over the limit of {MAX_LENGTH} characters.")
    quoted = {f"_quoted_{i}_": name for i, name in enumerate(re.findall(r"`([^`]+)`", text))}
    code = text
    for placeholder, name in quoted.items():
        code = code.replace(f"`{name}`", placeholder, 1)
    try:
        tree = ast.parse(" ".join(code.replace("^", "**").split()), mode="eval").body
    except SyntaxError, ValueError:
        raise InputError(
            f"'{text}' is not arithmetic. Check its brackets, and put a name that has spaces or "
            "dots in `back quotes`."
        ) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = quoted.get(node.id, node.id)
    return tree


@dataclass(frozen=True)
class Expression:
    """Checked arithmetic. Comparisons give 1 or 0, and nodata in an input stays nodata."""

    tree: ast.expr

    def __post_init__(self) -> None:
        self.evaluate(dict.fromkeys(self.names, 1.0))

    @classmethod
    def parse(cls, text: str) -> Expression:
        return cls(parse_syntax(text))

    @property
    def names(self) -> list[str]:
        """The names of the variables in the expression."""
        return list(dict.fromkeys(node.id for node in _find_variables(self.tree)))

    def rename_variable(self, old: str, new: str) -> str:
        """Its text, with the variable `new` in place of `old`."""
        tree = deepcopy(self.tree)
        for node in _find_variables(tree):
            node.id = f"`{new if node.id == old else node.id}`"
        return ast.unparse(tree)

    def evaluate(self, values: Mapping[str, Any]) -> np.ndarray:
        """The value in float64. What is undefined or infinite, such as log(0), is NaN."""
        with np.errstate(all="ignore"):
            result = _evaluate(self.tree, values)
        return np.where(np.isfinite(result), result, np.nan)


def _find_variables(tree: ast.expr) -> list[ast.Name]:
    nodes = list(ast.walk(tree))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    return [node for node in nodes if isinstance(node, ast.Name) and node not in called]


def _evaluate(node: ast.expr, values: Mapping[str, Any]) -> np.ndarray:
    def evaluate_all(*children: ast.expr) -> list[np.ndarray]:
        return [_evaluate(child, values) for child in children]

    match node:
        case ast.Constant(value=int(number) | float(number)) if number <= sys.float_info.max:
            return np.asarray(float(number))
        case ast.Name(id=name):
            try:
                return np.asarray(values[name], dtype=float)
            except TypeError, ValueError:
                raise InputError(f"'{name}' holds text, and arithmetic needs numbers.") from None
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](*evaluate_all(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](*evaluate_all(left, right))
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in OPERATORS:
            return OPERATORS[type(op)](*evaluate_all(left, right))
        case ast.BoolOp(op=op, values=operands):
            return reduce(OPERATORS[type(op)], evaluate_all(*operands))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in FUNCTIONS:
            function, count = FUNCTIONS[name]
            if len(arguments) != count:
                raise InputError(f"'{ast.unparse(node)}': {name} takes {count} argument(s).")
            return function(*evaluate_all(*arguments))
    raise InputError(
        f"'{ast.unparse(node)}' is not allowed. Use numbers, names (in `back quotes` if they have "
        "dots), + - * / ** %, comparisons, and, or, and the functions "
        f"{format_names(FUNCTIONS, 20)}."
    )
