import numpy as np
import pytest
from numpy.testing import assert_allclose

from isdm_gis import InputError
from isdm_gis.core.expression import Expression

NAN = np.nan
VALUES = {"a": np.array([0, 4, NAN]), "b.1 x": np.array([1, 2, 3]), "log": np.array([1, 1, 1])}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + a^2 * 3", [1, 49, NAN]),
        ("-a ** 2", [0, -16, NAN]),
        ("a ** 0", [1, 1, NAN]),
        ("`b.1 x` / a", [NAN, 0.5, NAN]),
        ("log(a) + log", [NAN, np.log(4) + 1, NAN]),
        ("(a > 1) - (a <= 1)", [-1, 1, NAN]),
        ("a == 0 or `b.1 x` == 3", [1, 0, NAN]),
        ("where(a, min(a, 3), 7)", [7, 3, NAN]),
        ("9 ** 9 ** 9 ** a", [9**9, NAN, NAN]),
    ],
)
def test_values_and_nodata(text, expected):
    assert_allclose(Expression.parse(text).evaluate(VALUES), expected)


@pytest.mark.parametrize(
    "text",
    ["", "a +", "a.real", "a[0]", "open(a)", "'a'", "lambda: a", "log(a, 2)", "9" * 400, "a" * 501],
)
def test_anything_but_arithmetic_is_rejected(text):
    with pytest.raises(InputError):
        Expression.parse(text)


def test_renaming_leaves_functions_alone():
    renamed = Expression.parse(Expression.parse("log(log) * `b.1 x`").rename_variable("log", "a b"))
    assert sorted(renamed.names) == ["a b", "b.1 x"]
    assert_allclose(renamed.evaluate({"a b": np.e, "b.1 x": 3}), 3)


def test_text_is_not_a_number():
    with pytest.raises(InputError, match="'a' holds text"):
        Expression.parse("a + 1").evaluate({"a": np.array(["oak"])})
