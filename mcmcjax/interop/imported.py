"""The target that an imported model becomes.

A variable whose support is one of `mcmcjax.constraints` is a parameter as it stands. Any other,
such as one with a bound that depends on another variable, is *transformed*: the parameter is its
unconstrained value, which the model's own library maps onto the support. The parameters thus
range over a fixed product of sets, as Gibbs blocks and users' proposals assume.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, is_traced, namespace
from mcmcjax.core.data import as_array
from mcmcjax.core.module import Module
from mcmcjax.core.target import Target
from mcmcjax.interop.blame import blame
from mcmcjax.interop.evaluation import compiled

type Values = dict[str, Any]
type Shapes = tuple[tuple[str, tuple[int, ...]], ...]


def unconstrained_name(name: str) -> str:
    """The name of the parameter that stands for a transformed variable."""
    return f"{name}_unconstrained__"


class Joint(Module):
    """A model's joint density, and what else its library can compute from it."""

    transformed: Shapes  # the transformed variables, parents first
    deterministic: tuple[str, ...]

    def __call__(self, params: Values) -> Array:
        """The log density of the parameters, with the Jacobians of the transformed variables."""
        raise NotImplementedError

    def terms(self, params: Values) -> Values:
        """Each variable's share of the log density."""
        raise NotImplementedError

    def data(self, params: Values) -> Values:
        """The observed values and the other data that have a name."""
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


class ImportedTarget(Target):
    """A model's posterior, which knows its start, its deterministic values and its axes."""

    log_density: Joint
    start: PyTree = None
    axes_json: str = "{}"  # text, so that it is no leaf

    def __call__(self, position: PyTree) -> Array:
        params, log_jacobian = self.transform(position)
        # The model might broadcast a value of the wrong shape, and so become another model.
        for name, value in params.items():
            if (shape := np.shape(value)) != (expected := np.shape(self.start[name])):
                raise ValueError(f"{name} has shape {expected} in the model, but got {shape}.")
        return self.log_density(params) + log_jacobian

    @property
    def init(self) -> PyTree:
        return dict(self.start)

    @property
    def derives(self) -> bool:  # type: ignore[override]
        return bool(self.log_density.transformed or self.log_density.deterministic)

    def derive(self, params: PyTree) -> PyTree:
        return self.log_density.values(params)

    def axes(self) -> dict[str, Any]:
        return dict(json.loads(self.axes_json))

    def blame(self, position: PyTree) -> str:
        """What makes the density or its gradient not finite, to append to a message."""
        params = jax.device_get(self.constrain(position))
        return blame(self.log_density.terms, self.log_density.data, params)

    def log_likelihood(self, values: Values) -> Values:
        """The pointwise log likelihood of one draw, for `fit.to_arviz(log_likelihood=...)`."""
        terms = self.log_density.log_likelihood(values)
        if not terms:
            raise ValueError("The model has no observed variable, and so no pointwise likelihood.")
        return terms

    def unconstrain(self, params: PyTree) -> PyTree:
        """The position of some variables, named as in the model. The rest are as in `init`."""
        given, batch = self._checked(params)
        params = {
            name: given[name] if name in given else _repeated(start, batch)
            for name, start in self.start.items()
        }
        for name, _ in self.log_density.transformed:
            if name in given:
                params[unconstrained_name(name)] = self._invert(name, given[name], params, batch)
        return super().unconstrain(params)

    def _checked(self, params: PyTree) -> tuple[Values, tuple[int, ...]]:
        """The latent variables among some values, and the leading axes that they share."""
        shapes = {name: np.shape(start) for name, start in self.start.items()}
        shapes |= dict(self.log_density.transformed)
        if not isinstance(params, Mapping):
            raise TypeError(f"A point of this model is a dict with names among {list(shapes)}.")
        given, batches = {}, {}
        for name in [name for name in params if name not in self.log_density.deterministic]:
            if name not in shapes:
                raise ValueError(f"{name!r} is none of the latent variables {list(shapes)}.")
            value = given[name] = as_array(params[name])
            batches[name] = value.shape[: max(value.ndim - len(shapes[name]), 0)]
            if value.shape != (*batches[name], *shapes[name]):
                raise ValueError(
                    f"{name} has shape {shapes[name]} in the model, but got {value.shape}."
                )
        if len(set(batches.values())) > 1:
            raise ValueError(f"Beyond their shapes in the model, the values have axes {batches}.")
        return given, next(iter(batches.values()), ())

    def _invert(self, name: str, value: Array, params: Values, batch: tuple[int, ...]) -> Array:
        """The unconstrained value of one transformed variable, given its parents."""
        joint, key = self.log_density, unconstrained_name(name)

        def invert(value: Array, params: Values) -> tuple[Array, Array]:
            params = {k: v.astype(self.start[k].dtype) for k, v in params.items()}
            values = joint.values(params) | {name: 1.0 * value}
            u = joint.unconstrained(values)[name]
            return u, joint.values(params | {key: u})[name]

        for _ in batch:
            invert = jax.vmap(invert)
        if is_traced(value, params):
            return invert(value, params)[0]
        with jax.enable_x64(True):
            u, restored = compiled(invert, value, params)(value, params)
        if not (np.isfinite(u).all() and np.allclose(restored, value, rtol=2e-2, atol=1e-6)):
            raise ValueError(f"{name} must be inside its support, but is {value}.")
        return u


def _repeated(value: Array, batch: tuple[int, ...]) -> Array:
    return namespace(value).broadcast_to(value, (*batch, *value.shape))
