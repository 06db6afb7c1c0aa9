"""The constraint for a support that lies between bounds."""

from typing import Any

import numpy as np

from mcmcjax import constraints
from mcmcjax.constraints import Constraint


def real_between(lower: Any, upper: Any) -> Constraint | None:
    """None unless each bound is known, and either finite or infinite throughout."""
    if lower is None or upper is None:
        return None
    if any(np.isfinite(bound).any() and not np.isfinite(bound).all() for bound in (lower, upper)):
        return None
    has_lower, has_upper = np.isfinite(lower).all(), np.isfinite(upper).all()
    if has_lower and has_upper:
        return constraints.interval(lower, upper)
    if has_lower:
        return constraints.greater_than(lower) if np.any(lower) else constraints.positive
    return constraints.less_than(upper) if has_upper else constraints.real


def integer_between(lower: Any, upper: Any) -> Constraint:
    """A range that holds every entry. None is an unknown bound, left for the density to enforce."""

    def whole(bound: Any, extreme: Any) -> int | None:
        return None if bound is None or not np.isfinite(bound).all() else int(extreme(bound))

    return constraints.integer(whole(lower, np.min), whole(upper, np.max))
