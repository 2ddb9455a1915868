"""A mean over seeds, with its 95% confidence interval."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, stdev
from typing import NamedTuple

import mpmath


class Estimate(NamedTuple):
    """A mean over seeds."""

    mean: float
    margin: float | None
    """Half the interval's width. One seed gives none."""


def estimate(values: Sequence[float]) -> Estimate:
    count = len(values)
    return Estimate(fmean(values), students_t(count - 1) * stdev(values) / math.sqrt(count) if count > 1 else None)


@cache
def students_t(freedom: int) -> float:
    """The value that |t| exceeds one time in twenty."""

    def excess(t: float) -> float:
        return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True) - 0.05)

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-9, verify=False))
