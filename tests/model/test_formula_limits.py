import time

import numpy as np
import pandas as pd
import pytest

from isdm_gis import InputError
from isdm_gis.model.formula import parse_formula
from tests.model.models import fit_predictor


def join_terms(operator, count, template="v{}"):
    return operator.join(map(template.format, range(count)))


OVERSIZED_FORMULAS = {
    "crossed": join_terms("*", 16),
    "just over": join_terms("*", 10),
    "many crossed": join_terms("*", 900),
    "interacted sums": join_terms(":", 30, "(a{0} + b{0})"),
    "square brackets": join_terms(":", 30, "[a{0} + b{0}]"),
    "signed operands": join_terms("*+", 30),
    "power of a sum": f"({join_terms('+', 30)})**15",
    "caret": f"({join_terms('+', 30)})^15",
    "nesting operator": join_terms("/", 30, "(a{0} + b{0})"),
    "two sides": f"{join_terms('*', 30)} ~ a",
    "polynomials": join_terms(":", 12, "poly(v{}, 8)"),
    "deep brackets": "(" * 2000 + "a" + ")" * 2000,
    "deep expression": "I(" + "-" * 4000 + "a)",
    "long sum": join_terms("+", 1010),
    "repeats": join_terms("*", 10) + "+a" * 970,
    "long interactions": f"({join_terms('*', 10, 'a{}')}):{join_terms(':', 900)}",
}


@pytest.mark.parametrize("name", OVERSIZED_FORMULAS)
def test_an_oversized_formula_is_refused_within_a_second(name):
    start = time.process_time()
    with pytest.raises(InputError):
        parse_formula(OVERSIZED_FORMULAS[name])
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("text", "term_count"),
    [
        (join_terms("*", 9), 512),
        (f"{join_terms('*', 9)} + {join_terms('*', 8)}*w", 768),
        ("(a + b):(c + d) * e - 1", 9),
        (join_terms("+", 200), 201),
    ],
    ids=range(4),
)
def test_a_formula_within_the_limit_is_expanded(text, term_count):
    assert len(parse_formula(text).products) == term_count


@pytest.mark.parametrize(
    "text", [join_terms(":", 6, "C(c{})"), join_terms("+", 6, "s(v{}, k=400)")]
)
def test_too_many_coefficients_are_refused_before_any_is_built(text):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"v{index}": rng.random(5000) for index in range(6)})
    table = table.assign(**{f"c{index}": rng.integers(50, size=5000) for index in range(6)})
    start = time.process_time()
    with pytest.raises(InputError, match="the limit is 1000"):
        fit_predictor(text, table)
    assert time.process_time() - start < 1
