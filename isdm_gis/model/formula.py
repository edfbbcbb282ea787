"""Formula text as terms. Nothing here sees data, and no text is run as code."""

import ast
import math
import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Token

from isdm_gis.core.errors import InputError
from isdm_gis.core.expression import Expression, parse_syntax
from isdm_gis.covariates.recipes import COORDINATES

YEAR, SITE = "year", "site"
MAX_FORMULA_LENGTH = 5000
MAX_POWER = 8
MAX_BASIS_SIZE = 400
MAX_COEFFICIENTS = 1000
MAX_NESTING_DEPTH = 50
MAX_INTERACTION_ORDER = 20
RANDOM_EFFECT = re.compile(
    r"(?:^|\+)\s*\((?P<effects>(?:[^()|]|\([^()]*\))+)\|\|?(?P<groups>[^()|]+)\)\s*(?=[+-]|$)"
)
GROUP = re.compile(r"`[^`]+`|[\w.]+")
GROUPS = re.compile(rf"(?:{GROUP.pattern})(?:\s*:\s*(?:{GROUP.pattern}))*")
ONLY_TERMS = "give only the terms to the right of ~, joined by +."


@dataclass(frozen=True)
class Power:
    """An expression that is standardised, and then raised to a whole power."""

    expression: str
    exponent: int = 1


@dataclass(frozen=True)
class ProductSpec:
    """A product of powers and of categorical variables."""

    label: str
    powers: tuple[Power, ...] = ()
    categories: tuple[str, ...] = ()


@dataclass(frozen=True)
class SmoothSpec:
    """A smooth of `expressions`, times `by`. `basis` is the kind of a registered term."""

    label: str
    expressions: tuple[str, ...]
    size: int
    basis: str
    by: str | None = None

    @property
    def is_spatial(self) -> bool:
        return self.expressions == COORDINATES


@dataclass(frozen=True)
class RandomSpec:
    """A random intercept, or a random `slope`, for each combination of the `groups` columns."""

    label: str
    groups: tuple[str, ...]
    slope: Power | None = None


@dataclass(frozen=True)
class Formula:
    products: tuple[ProductSpec, ...]
    smooths: tuple[SmoothSpec, ...] = ()
    random_effects: tuple[RandomSpec, ...] = ()

    @property
    def nonlinear_expressions(self) -> list[str]:
        """The expressions of its smooths and random slopes."""
        expressions = [e for spec in self.smooths for e in (*spec.expressions, spec.by) if e]
        return expressions + [spec.slope.expression for spec in self.random_effects if spec.slope]

    @property
    def categories(self) -> list[str]:
        """The variables that it marks with C()."""
        return [name for spec in self.products for name in spec.categories]

    @property
    def expression_names(self) -> list[str]:
        """The variables that it reads outside C() and groups."""
        expressions = [power.expression for spec in self.products for power in spec.powers]
        expressions = list(dict.fromkeys(expressions + self.nonlinear_expressions))
        return [name for text in expressions for name in Expression.parse(text).names]

    @property
    def names(self) -> list[str]:
        """The variables that prediction needs."""
        return list(dict.fromkeys(self.expression_names + self.categories))

    @property
    def has_field(self) -> bool:
        return any(spec.is_spatial for spec in self.smooths)

    @property
    def groups(self) -> list[str]:
        """The variables that group its random effects."""
        return list(dict.fromkeys(name for spec in self.random_effects for name in spec.groups))

    @property
    def columns(self) -> list[str]:
        """The variables that fitting needs."""
        return list(dict.fromkeys(self.names + self.groups))


@cache
def parse_formula(text: str) -> Formula:
    """Parse the right-hand side of a formula. A leading ~, as R users write, is allowed."""
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(f"the formula is over the limit of {MAX_FORMULA_LENGTH} characters.")
    text, random_effects = _extract_random_effects(text.strip().removeprefix("~"))
    terms: list[ProductSpec] = []
    smooths: list[SmoothSpec] = []
    parsed_factors: dict[str, list[ProductSpec | SmoothSpec]] = {}
    for factors in _split(text):
        for factor in factors:
            if factor.expr != "1" and factor.expr not in parsed_factors:
                parsed_factors[factor.expr] = _read_factor(factor, text)
        parts = [parsed_factors[factor.expr] for factor in factors if factor.expr != "1"]
        _check_term_count(text, len(terms) + len(smooths) + math.prod(map(len, parts)))
        for combination in product(*parts):
            crossed = [part for part in combination if isinstance(part, ProductSpec)]
            if len(crossed) == len(combination):
                terms.append(_cross(crossed))
            elif len(combination) == 1 and isinstance(combination[0], SmoothSpec):
                smooths.append(combination[0])
            else:
                raise InputError(f"'{text}': a smooth cannot be part of an interaction.")
    if not (terms or smooths or random_effects):
        raise InputError(f"the formula '{text}' has no terms. Write 1 for an intercept alone.")
    if len(fields := [s.by for s in smooths if s.is_spatial]) > len(set(fields)):
        raise InputError(f"'{text}' has more than one s(x, y). Keep one.")
    return Formula(tuple(terms), tuple(smooths), tuple(random_effects))


def _extract_random_effects(text: str) -> tuple[str, list[RandomSpec]]:
    """The text without its terms of the form (1 + a | group), and those terms."""
    specs: list[RandomSpec] = []

    def extract(match: re.Match[str]) -> str:
        prefix = text[: match.start()]
        if prefix.count("(") != prefix.count(")") or prefix.count("`") % 2:
            return match[0]
        label, names = match[0].strip("+ \n"), GROUP.findall(match["groups"])
        if not GROUPS.fullmatch(match["groups"].strip()):
            raise InputError(
                f"'{label}': after | give one column, or several joined by a colon. For nested "
                "groups, write (1 | a) + (1 | a:b)."
            )
        groups, effects = tuple(name.strip("`") for name in names), parse_formula(match["effects"])
        if effects.smooths or any(s.categories or len(s.powers) > 1 for s in effects.products):
            raise InputError(f"'{label}': before | give 1 and numeric variables, joined by +.")
        for spec in effects.products:
            name = f"{spec.label} | " * bool(spec.powers) + ":".join(groups)
            if name in (other.label for other in specs):
                raise InputError(f"'{text}' has the random effect '{name}' twice. Keep one.")
            specs.append(RandomSpec(name, groups, *spec.powers))
        return "" if prefix.strip() else "1 "

    return RANDOM_EFFECT.sub(extract, text), specs


def _split(text: str) -> list[list[formulaic.parser.types.Factor]]:
    try:
        _refuse_arithmetic(text)
        _check_expansion(text)
        parsed = formulaic.Formula(text, _ordering="none")
    except RecursionError, MemoryError:  # Python's parser raises either
        raise InputError(
            f"the formula '{text[:40]}...' is nested too deeply. Simplify it."
        ) from None
    except (FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"the formula '{text}' cannot be read: {cause}") from None
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise InputError(f"'{text}': {ONLY_TERMS}")
    return [list(term.factors) for term in parsed]


@dataclass
class _TermCount:
    """Of the text read so far at one bracket depth, by operator precedence: +, then *, then :."""

    summed: int = 0
    crossed: int = 0
    interacted: int = 1
    order: int = 0  # the most factors in a term since the last +
    max_order: int = 0

    @property
    def total(self) -> int:
        return self.summed + (self.crossed + 1) * (self.interacted + 1) - 1


def _check_expansion(text: str) -> None:
    """Count the terms, repeats included, without expanding them: that takes exponential time."""
    stack = [_TermCount()]
    for token in tokenize(text):
        count = stack[-1]
        if token.kind is Token.Kind.CONTEXT and token.token in "([":
            stack.append(_TermCount())
        elif token.kind is Token.Kind.CONTEXT and len(stack) > 1:
            stack.pop()
            stack[-1].interacted *= count.total
            stack[-1].order += count.max_order
        elif token.kind is Token.Kind.OPERATOR and "*" in token.token:
            count.crossed, count.interacted = count.total - count.summed, 1
        elif token.kind is Token.Kind.OPERATOR and ":" not in token.token:
            stack[-1] = _TermCount(count.total, max_order=count.max_order)
        elif token.kind is not Token.Kind.OPERATOR:
            count.order += 1
        count = stack[-1]
        count.max_order = max(count.max_order, count.order)
        if count.order > MAX_INTERACTION_ORDER:
            raise InputError(
                f"the formula '{text[:40]}...' has an interaction of over {MAX_INTERACTION_ORDER} "
                "variables. Use fewer."
            )
        if len(stack) > MAX_NESTING_DEPTH:
            raise InputError(
                f"the formula '{text[:40]}...' nests brackets over {MAX_NESTING_DEPTH} deep. "
                "Remove some."
            )
        # Repeats are merged later, and parse_formula then applies the exact limit.
        if count.total > 2 * MAX_COEFFICIENTS:
            _check_term_count(text, count.total)


def _check_term_count(text: str, term_count: int) -> None:
    if term_count > MAX_COEFFICIENTS:
        raise InputError(
            f"the formula '{text[:80]}' expands to {term_count:,} terms or more, and the limit is "
            f"{MAX_COEFFICIENTS} coefficients. Use fewer interactions: a * b * c includes every "
            "combination, and a:b only one."
        )


def _refuse_arithmetic(text: str) -> None:
    """As in R, a + a^2 would otherwise be a alone, and a / b would be a + a:b."""
    for token, following in pairwise(tokenize(text)):
        sign = token.token.strip("+") if token.kind is Token.Kind.OPERATOR else ""
        if "|" in sign:
            raise InputError(f"'{text}': add a random effect in brackets, as + (1 | observer).")
        if "~" in sign:
            raise InputError(f"'{text}': {ONLY_TERMS}")
        if sign not in ("", ":", "*") and (sign, following.token) != ("-", "1"):
            raise InputError(
                f"'{text}': between terms, {sign} is not arithmetic. Put arithmetic inside I(), "
                "as I(elevation**2) or I(rain / heat), and write interactions as a:b or a * b."
            )


def _cross(parts: list[ProductSpec]) -> ProductSpec:
    return ProductSpec(
        ":".join(part.label for part in parts) or "Intercept",
        tuple(power for part in parts for power in part.powers),
        tuple(name for part in parts for name in part.categories),
    )


def _read_factor(
    factor: formulaic.parser.types.Factor, text: str
) -> list[ProductSpec | SmoothSpec]:
    if factor.eval_method.value == "lookup":
        return [ProductSpec(factor.expr, (Power(f"`{factor.expr}`"),))]
    first, last = factor.token.source_loc if factor.token else (None, None)
    label = factor.expr if first is None or last is None else text[first : last + 1]
    match parse_syntax(label):
        case ast.Call(func=ast.Name(id="s")) as call:
            return [_read_smooth(label, call)]
        case ast.Call(func=ast.Name(id="ar1"), args=[time], keywords=[]):
            return [SmoothSpec(label, (_text(time),), 0, "ar1")]
        case ast.Call(func=ast.Name(id="C" | "factor"), args=[ast.Name(id=name)], keywords=[]):
            return [ProductSpec(label, categories=(name,))]
        case ast.Call(func=ast.Name(id="poly"), args=[base, ast.Constant(value=int(degree))]):
            exponents = range(1, _checked_power(label, degree) + 1)
            return [ProductSpec(f"{label}[{n}]", (Power(_text(base), n),)) for n in exponents]
        case ast.Call(func=ast.Name(id="I"), args=[inner], keywords=[]):
            return [ProductSpec(label, _monomial(label, inner) or (Power(_text(inner)),))]
        case other:
            return [ProductSpec(label, (Power(_text(other)),))]


def _monomial(label: str, node: ast.expr) -> tuple[Power, ...]:
    """The factors of a product of whole powers, or nothing if `node` is other arithmetic."""
    match node:
        case ast.Name() | ast.Call():
            return (Power(_text(node)),)
        case ast.BinOp(left=base, op=ast.Pow(), right=ast.Constant(value=int(n))) if n > 0:
            powers = _monomial(label, base)
            return tuple(Power(p.expression, _checked_power(label, p.exponent * n)) for p in powers)
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            sides = _monomial(label, left), _monomial(label, right)
            return sides[0] + sides[1] if all(sides) else ()
    return ()


def _checked_power(label: str, exponent: int) -> int:
    if not 1 <= exponent <= MAX_POWER:
        raise InputError(f"'{label}': a power runs from 1 to {MAX_POWER}. For more, use s().")
    return exponent


def _text(node: ast.expr) -> str:
    """Checked text for `node` that parses back to it, whatever characters its names hold."""
    variables = Expression(node).names
    if not variables:
        raise InputError(f"'{ast.unparse(node)}' is a constant, and a term must read a variable.")
    for child in ast.walk(node):
        if isinstance(child, ast.Name) and child.id in variables:
            child.id = f"`{child.id}`"
    text = ast.unparse(node)
    for child in ast.walk(node):
        if isinstance(child, ast.Name):
            child.id = child.id.strip("`")
    return text


def _read_smooth(label: str, call: ast.Call) -> SmoothSpec:
    options = {word.arg: getattr(word.value, "value", None) for word in call.keywords}
    expressions = tuple(_text(argument) for argument in call.args)
    coordinates = {f"`{name}`" for name in COORDINATES}
    spatial = set(expressions) == coordinates
    default_basis = "tp" if not spatial else "gp" if "k" in options else "lattice"
    by = next((_text(word.value) for word in call.keywords if word.arg == "by"), None)
    options.pop("by", None)
    size = options.pop("k", 10 if len(expressions) == 1 else 100 if spatial else 30)
    basis = options.pop("bs", default_basis)
    if options or len(set(expressions)) not in (1, 2) or len(expressions) > 2:
        raise InputError(
            f"'{label}': a smooth takes one or two variables, and optionally k, bs and by."
        )
    if not spatial and coordinates & set(expressions):
        raise InputError(f"'{label}': x and y enter a smooth only together, as s(x, y).")
    if not isinstance(basis, str) or (basis in ("gp", "lattice") and not spatial):
        raise InputError(f"'{label}': bs is 'tp' (thin plate) or, for s(x, y) only, 'gp'.")
    smallest = len(expressions) + 2
    if not isinstance(size, int) or not smallest <= size <= MAX_BASIS_SIZE:
        raise InputError(f"'{label}': k is a whole number from {smallest} to {MAX_BASIS_SIZE}.")
    if basis == "lattice" and default_basis != basis:
        raise InputError(f"'{label}': a lattice takes its resolution from the data. Remove k.")
    expressions = COORDINATES if spatial else expressions
    return SmoothSpec(label, expressions, size, "tp" if basis == "ds" else basis, by)
