"""What each importer provides for a model: its variables, its density, and how to simulate it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.api.generative import Data, Values
from mcmcjax.core import precision
from mcmcjax.core.arrays import Array
from mcmcjax.core.module import Module

type Names = tuple[str, ...]
type Shapes = tuple[tuple[str, tuple[int, ...]], ...]


def unconstrained_name(name: str) -> str:
    """The name of the parameter that stands for a transformed variable."""
    return f"{name}_unconstrained__"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Variables:
    """A model's variables by their roles."""

    latent: Shapes
    observed: Shapes
    discrete: Names  # among the latent ones, as are the next three
    enumerated: Names = ()  # marked to be summed out
    series: Names = ()  # drawn step by step in a loop, along their first axis
    given_none: Names = ()  # latent only because their `obs` is None
    imputed: Names = ()  # deterministic, and made of `x_observed` and `x_unobserved`
    unsimulated: Names = ()  # parts of the density that a simulation ignores, in words
    has_float64: bool = True


class Joint(Module):
    """A model's joint density, and what else its library can compute from it."""

    transformed: Shapes  # the transformed variables, parents first
    deterministic: Names
    variables: Variables

    @property
    def dtype(self) -> np.dtype:
        """The highest precision that the model can be traced and run in."""
        has_float64 = self.variables.has_float64 and precision.platform() != "tpu"
        return precision.FLOAT64 if has_float64 else precision.FLOAT32

    def __call__(self, params: Values) -> Array:
        """The log density of the parameters, with the Jacobians of the transformed variables."""
        return functools.reduce(jnp.add, map(jnp.sum, self.terms(params).values()))

    def inputs(self) -> Values:
        """A NumPyro model's arguments or a PyMC model's `pm.Data`, by name and as given."""
        raise NotImplementedError

    def terms(self, params: Values) -> Values:
        """Each variable's share of the log density."""
        raise NotImplementedError

    def scores(self, params: Values) -> tuple[Values, Values]:
        """The terms and the pointwise likelihoods, both finite so that they can be subtracted."""

        def finite(term: Array) -> Array:
            # Low enough to count as zero density, and small enough to leave half of the digits.
            floor = -(float(jnp.finfo(jnp.result_type(float)).eps) ** -0.5)
            return jnp.where(term == -jnp.inf, floor, term)

        terms = jax.tree.map(finite, self.terms(params))
        return terms, {name: terms[name] for name, _ in self.variables.observed}

    def data(self, params: Values) -> Values:
        """The observed values and the other named data, in a form that JAX can trace."""
        raise NotImplementedError

    def named_data(self, params: Values) -> Data:
        """The data as NumPy arrays, given any parameters."""
        raise NotImplementedError

    def values(self, params: Values) -> Values:
        """Every latent and deterministic variable."""
        raise NotImplementedError

    def unconstrained(self, values: Values) -> Values:
        """The unconstrained value of each transformed variable."""
        raise NotImplementedError

    def log_likelihood(self, values: Values) -> Values:
        """The pointwise log density of each observed variable."""
        raise NotImplementedError

    def simulate(
        self,
        rng: np.random.Generator,
        given: Values,
        shape: tuple[int, ...],
        names: list[str],
        keeps_data: bool,
    ) -> Values:
        """The variables in `names` from a forward run, with the latent ones in `given` fixed.

        `given` and the result have the leading axes `shape`. With `keeps_data`, the observed
        variables are given too, as they are in a model that sets some `obs` to None.
        """
        raise NotImplementedError
