"""Constraints: smooth maps from the whole real line onto a parameter's support.

Vector and matrix constraints act on the last axes, so any leading axes are a batch. Rounding never
puts a parameter on its bound, where a density may have a pole.
"""

from mcmcjax.constraints.bounds import (
    greater_than,
    integer,
    interval,
    less_than,
    positive,
    real,
    unit_interval,
)
from mcmcjax.constraints.directions import circular, unit_vector
from mcmcjax.constraints.matrices import (
    cholesky_correlation,
    cholesky_covariance,
    correlation,
    covariance,
)
from mcmcjax.constraints.vectors import ordered, positive_ordered, simplex, sum_to_zero
from mcmcjax.core.constraint import Constraint

__all__ = [
    "Constraint",
    "cholesky_correlation",
    "cholesky_covariance",
    "circular",
    "correlation",
    "covariance",
    "greater_than",
    "integer",
    "interval",
    "less_than",
    "ordered",
    "positive",
    "positive_ordered",
    "real",
    "simplex",
    "sum_to_zero",
    "unit_interval",
    "unit_vector",
]
