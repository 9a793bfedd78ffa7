"""Decides whether two LaTeX formulas are exactly equal.

math-verify does the comparison, but it rounds decimals and ignores tiny differences. Decimals are therefore
converted to fractions first, and a verdict of equality is checked again.

When math-verify's `parse` cannot read a formula, it falls back to a part of the formula. This module therefore
calls the LaTeX parser that math-verify pins directly.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, product
from typing import Any

_DECIMAL = re.compile(r"(?<![\d.])(\d*)\.(\d+)")
_EXPONENT = re.compile(r"(?<![\d.A-Za-z])(\d+(?:\.\d+)?)[eE]\+?(-?\d+)")
_REPEATING = re.compile(r"(?<![\d.])(\d*)\.(\d*) ?\\(?:overline|bar|dot) ?(?:\{(\d+)\}|(\d))")
_MIXED = re.compile(r"(?<![\d._^])(\d+) ?(\\frac ?\{ ?\d+ ?\} ?\{ ?\d+ ?\})")
# The parser reads any two adjacent numbers as a mixed number, so it would read 2(3) as 5.
_FACTOR = re.compile(r"((?<![\d_^])\d+|\)|\\frac\{\d+\}\{\d+\}) ?(?=\(|\\frac)|(\)) ?(?=\d)")
# The parser drops a number's base and a function's primes.
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")
_PRIMES = re.compile(r"(?<=[A-Za-z])'+")
# Beyond these limits, parsing or evaluating takes seconds. The limits on length and depth grow with the label's
# length and depth.
_MAX_LENGTH, _MAX_DEPTH = 200, 6
_MAX_DIGITS, _MAX_FACTORIAL = 100_000, 10_000


def same_formula(claim: str, truth: str) -> bool:
    from math_verify import verify

    if len(claim) > _MAX_LENGTH + 2 * len(truth) or _depth(claim) > _MAX_DEPTH + _depth(truth):
        return False
    bases = [_BASE.findall(text) for text in (claim, truth)]
    if (all(bases) and bases[0] != bases[1]) or _PRIMES.findall(claim) != _PRIMES.findall(truth):
        return False
    keeps_case = _uses_both_cases(claim) or _uses_both_cases(truth)
    given, true = _parse(claim, keeps_case), _parse(truth, keeps_case)
    if given is None or true is None:
        return False
    if _is_too_large(given) or _is_too_large(true):
        return bool(given == true)
    return verify(true, given, timeout_seconds=None) and not _differ_slightly(given, true)


def as_float(formula: str) -> float | None:
    """The value of a formula that is a real number."""
    if len(formula) > _MAX_LENGTH or _depth(formula) > _MAX_DEPTH:
        return None
    parsed = _parse(formula)
    if not getattr(parsed, "is_number", False) or _is_too_large(parsed):
        return None
    value = parsed.doit().evalf(30)
    return float(value) if value.is_Number and value.is_finite else None


def _uses_both_cases(formula: str) -> bool:
    """If a formula has both R and r, they are different variables. Otherwise case is ignored."""
    letters = set(re.sub(r"\\[A-Za-z]+", "", formula))
    return any(letter.isupper() and letter.lower() in letters for letter in letters)


@lru_cache(maxsize=4096)
def _parse(formula: str, keeps_case: bool = False) -> Any:
    """Returns None unless the complete formula can be parsed."""
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from math_verify.grader import should_treat_as_complex

    # The parser's removal of units is off, because it would read 2ab and 2t as 2.
    spelling = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, boxed="none")
    try:
        return latex2sympy(
            _exact(formula),
            is_real=not should_treat_as_complex(formula),
            normalization_config=spelling,
            conversion_config=ConversionConfig(lowercase_symbols=not keeps_case),
        )
    except Exception:  # noqa: BLE001 - the parser raises a plain Exception for text that is not a formula
        return None


def _exact(formula: str) -> str:
    """Rewrites every decimal as a fraction, and every mixed number as a sum."""

    def repeating(match: re.Match[str]) -> str:
        period = match[3] or match[4]
        start = match[1] + match[2]
        return rf"\frac{{{int(start + period) - int(start or 0)}}}{{{'9' * len(period)}{'0' * len(match[2])}}}"

    formula = _MIXED.sub(r"(\1+\2)", formula)
    formula = _EXPONENT.sub(r"(\1\\cdot 10^{\2})", _REPEATING.sub(repeating, formula))
    formula = re.sub(r"(?<![\d.])([\d.]+|(?<=\})) ?\\?%", r"\1\\cdot\\frac{1}{100}", formula)
    formula = _DECIMAL.sub(
        lambda match: rf"\frac{{{int(match[1] + match[2])}}}{{1{'0' * len(match[2])}}}", formula
    )
    return _FACTOR.sub(r"\1\2\\cdot ", formula)


def _depth(formula: str) -> int:
    """The nesting depth. Each pair of `|` adds a level, because the parser tries every way to nest them."""
    brackets = accumulate((sign in "([{") - (sign in ")]}") for sign in formula)
    return max(brackets, default=0) + formula.count("|") // 2


def _is_too_large(parsed: Any) -> bool:
    """Checks inner expressions first, so that no expression is evaluated before it is known to be small."""
    import sympy

    for node in (node for part in _scalars(parsed) for node in sympy.postorder_traversal(part)):
        if isinstance(node, (sympy.Pow, sympy.exp)) and node.exp.is_number:
            base = abs(node.base.evalf()) if node.base.is_number else sympy.Integer(10)
            digits = abs(node.exp.evalf() * sympy.log(base, 10).evalf()) if base != 0 else base
            if digits.is_Float and digits > _MAX_DIGITS:
                return True
        elif isinstance(node, (sympy.factorial, sympy.gamma)) and node.args[0].is_number:
            size = abs(node.args[0].evalf())
            if size.is_Float and size > _MAX_FACTORIAL:
                return True
    return False


def _scalars(parsed: Any) -> Iterator[Any]:
    """The sides of relations, and the members of sets, tuples, intervals and matrices."""
    import sympy

    if isinstance(parsed, sympy.MatrixBase):
        yield from parsed
    elif isinstance(parsed, sympy.MatrixExpr):
        for part in parsed.args:
            yield from _scalars(part)
    elif isinstance(parsed, sympy.Expr):
        yield parsed
    else:
        for part in parsed.args:
            yield from _scalars(part)


def _differ_slightly(given: Any, true: Any) -> bool:
    given_parts, true_parts = list(_scalars(given)), list(_scalars(true))
    if given == true or (len(given_parts) == len(true_parts) and all(map(_are_equal, given_parts, true_parts))):
        return False
    return any((a - b).evalf(chop=True) == 0 and not _are_equal(a, b) for a, b in product(given_parts, true_parts))


def _are_equal(first: Any, second: Any) -> bool:
    return bool(first == second or (first - second).doit().equals(0))
