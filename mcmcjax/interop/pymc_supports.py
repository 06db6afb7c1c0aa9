"""The constraint that stands for each of a PyMC model's free variables."""

from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.transforms import Ordered
from pymc.logprob import transforms
from pymc.pytensorf import constant_fold
from pytensor.graph.basic import Variable

from mcmcjax import constraints
from mcmcjax.constraints import Constraint
from mcmcjax.interop.bounds import integer_between, real_between

_EQUIVALENTS = {
    type(None): constraints.real,
    transforms.LogTransform: constraints.positive,
    transforms.LogOddsTransform: constraints.unit_interval,
    transforms.SimplexTransform: constraints.simplex,
    # PyMC leaves an angle periodic on the whole line, where its density has no finite integral.
    transforms.CircularTransform: constraints.circular,
}
# From a distribution's parameters to its lowest and highest value.
_INTEGER_RANGES: dict[Any, Any] = {
    pm.Bernoulli: lambda *_: (0, 1),
    pm.Categorical: lambda p: (0, p.shape[-1] - 1),
    pm.DiscreteUniform: lambda lower, upper: (lower, upper),
    pm.Binomial: lambda n, *_: (0, n),
    pm.BetaBinomial: lambda n, *_: (0, n),
    pm.Poisson: lambda *_: (0, None),
    pm.NegativeBinomial: lambda *_: (0, None),
    pm.Geometric: lambda *_: (1, None),
}


def constraint_of(variable: Any, transform: Any) -> Constraint | None:
    """None if the variable is left to PyMC's own transform."""
    if np.dtype(variable.dtype).kind in "biu":
        return _integers(variable)
    if isinstance(transform, transforms.IntervalTransform):
        lower, upper = transform.args_fn(*variable.owner.inputs)
        return real_between(
            -np.inf if lower is None else _constant(lower),
            np.inf if upper is None else _constant(upper),
        )
    if type(transform) is Ordered and transform.ascending:
        return constraints.positive_ordered if transform.positive else constraints.ordered
    return _EQUIVALENTS.get(type(transform))


def _integers(variable: Any) -> Constraint:
    op = variable.owner.op
    if getattr(op, "ndim_supp", 0):
        raise ValueError(
            f"The latent variable {variable.name!r} is a discrete vector, such as counts with a "
            "fixed total, which moves of one entry may be unable to change. Write it as scalar "
            "variables, or sum it out."
        )
    for distribution, extremes in _INTEGER_RANGES.items():
        if isinstance(op, distribution) and hasattr(op, "dist_params"):
            return integer_between(*map(_constant, extremes(*op.dist_params(variable.owner))))
    return constraints.integer()


def _constant(bound: Any) -> Any:
    """The value of a bound, or None if it depends on a random variable."""
    if isinstance(bound, Variable):
        (bound,) = constant_fold([bound], raise_not_constant=False)
    return None if isinstance(bound, Variable) else bound
