"""The row count as a run-time value, so that one plan serves a range of counts."""

import operator
from collections.abc import Callable
from typing import Any


def row_range(m: int) -> range:
    """Returns the counts that share a plan with `m`: 16 ranges an octave, and fewer once a row of tiles costs little.

    One row is alone, because the stride of an axis of size 1 says nothing about the next row.
    """
    if m <= 1:
        return range(m, m + 1)
    step = max((1 << (m - 1).bit_length()) >> (5 if m <= 4096 else 4 if m <= 8192 else 3), 8 if m > 8 else 4)
    top = m + -m % step
    return range(max(top - step + 1, 2), top + 1)


class Count:
    """An integer that grows with the row count: a formula in `m`, and its value at the top of the range.

    It has arithmetic but no order and no truth value, so no decision of a plan can depend on the count by accident.
    """

    def __init__(self, formula: str, most: int) -> None:
        self.formula, self.most = formula, most

    def __repr__(self) -> str:
        return self.formula

    def __bool__(self) -> bool:
        raise TypeError(f"{self.formula} is known only at run time")

    def _apply(self, sign: str, function: Callable[[int, int], int], other: "Count | int") -> "Count":
        return Count(f"({self!r} {sign} {other!r})", function(self.most, most(other)))

    def __add__(self, other: "Count | int") -> "Count":
        return self._apply("+", operator.add, other)

    def __mul__(self, other: "Count | int") -> "Count":
        return self._apply("*", operator.mul, other)

    def __floordiv__(self, other: int) -> "Count":
        return self._apply("//", operator.floordiv, other)

    def __neg__(self) -> "Count":
        return Count(f"(-{self!r})", -self.most)

    __radd__, __rmul__ = __add__, __mul__


def count_over(counts: range) -> Any:
    """Returns `m` for a plan that serves `counts`, which is an int if there is only one."""
    return Count("m", counts[-1]) if len(counts) > 1 else counts[0]


def most(value: Count | int) -> int:
    return value.most if isinstance(value, Count) else value


def as_function(values: tuple[Any, ...]) -> Callable[[int], Any]:
    """Evaluates nested tuples of ints and Counts for an `m`. Compiled once, they all take about a microsecond."""
    return eval(f"lambda m: {values!r}", {})
