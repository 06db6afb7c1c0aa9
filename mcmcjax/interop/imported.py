"""The target that an imported model becomes.

A variable whose support is one of `mcmcjax.constraints` is a parameter as it stands. Any other,
such as one with a bound that depends on another variable, is *transformed*: the parameter is its
unconstrained value, which the model's own library maps onto the support. The parameters thus
range over a fixed product of sets, as Gibbs blocks and users' proposals assume.
"""

import collections
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mcmcjax.api.describe import listing
from mcmcjax.api.each_draw import check_new_indices
from mcmcjax.api.generative import Data, GenerativeTarget, Values
from mcmcjax.core.arrays import Array, PyTree, is_traced, namespace
from mcmcjax.core.data import as_array
from mcmcjax.core.frames import categories_of
from mcmcjax.core.precision import working_precision
from mcmcjax.core.target import Target
from mcmcjax.interop.blame import blame
from mcmcjax.interop.evaluation import compiled
from mcmcjax.interop.joint import Joint, unconstrained_name
from mcmcjax.interop.new_inputs import check_columns, check_labels, reusable
from mcmcjax.interop.summation import summed_out
from mcmcjax.tracing.indices import trial_positions
from mcmcjax.tracing.program import Program

_PACKAGE = str(Path(__file__).parents[1])


class ImportedTarget(GenerativeTarget):
    """A model's posterior, which knows its start, its deterministic values and its axes."""

    log_density: Joint
    start: PyTree = None
    axes_json: str = "{}"  # as JSON, so that the labels are static and not leaves of the pytree
    time_json: str = "{}"
    why_not_sampled: str = ""  # if not empty, the target serves only for predictions

    def __call__(self, position: PyTree) -> Array:
        params, log_jacobian = self.transform(position)
        # The model might broadcast a value of the wrong shape, and so become another model.
        for name, value in params.items():
            if (shape := np.shape(value)) != (expected := np.shape(self.start[name])):
                raise ValueError(f"{name} has shape {expected} in the model, but got {shape}.")
        return self.log_density(params) + log_jacobian

    @property
    def init(self) -> PyTree:
        self._check_data()
        return dict(self.start)

    @property
    def derives(self) -> bool:  # type: ignore[override]
        return bool(self.log_density.transformed or self.log_density.deterministic)

    def derive(self, params: PyTree) -> PyTree:
        return self.log_density.values(params)

    def axes(self) -> dict[str, Any]:
        return dict(json.loads(self.axes_json))

    def categories(self) -> dict[str, list[Any]]:
        found = (categories_of(value, name) for name, value in self.log_density.inputs().items())
        return dict(collections.ChainMap(*found))

    def time_types(self) -> dict[str, str]:
        return dict(json.loads(self.time_json))

    @property
    def observed(self) -> tuple[str, ...]:
        variables = self.log_density.variables
        return *dict(variables.observed), *variables.given_none

    def named_data(self) -> Data:
        with working_precision(self.log_density.dtype):
            return self.log_density.named_data(self.start)

    def predict(
        self,
        rng: np.random.Generator,
        draws: Values,
        fitted: Target | None,
        axes: dict[str, Any],
        whole: bool,
    ) -> Values:
        joint, variables = self.log_density, self.log_density.variables
        shape, is_new = jax.tree.leaves(draws)[0].shape[:2], fitted is not self
        if is_new:
            known = None
            if isinstance(fitted, ImportedTarget):
                known = fitted.log_density.variables
                check_columns(fitted.log_density.inputs(), joint.inputs())
            given, wanted = reusable(draws, variables, joint.deterministic, known)
            check_labels(list(given), axes, self.axes())
            self._check_indices()
        else:
            given = {name: draws[name] for name in dict(variables.latent)}
            wanted = [*dict(variables.observed), *variables.imputed]
        if not (wanted or whole):
            raise ValueError(
                "The model has no observed variable to draw. Pass a function f(key, params)."
            )
        # If the new model has some `obs` of None, only those are drawn, and other data are kept.
        keeps_data = is_new and bool(variables.given_none)
        return joint.simulate(rng, given, shape, self._names() if whole else wanted, keeps_data)

    def prior(self, rng: np.random.Generator, count: int) -> Values:
        joint = self.log_density
        if ignored := joint.variables.unsimulated:
            warnings.warn(
                f"Draws from the prior ignore {listing(ignored)}, which no simulation can follow. "
                "To include that, sample the model without its data.",
                skip_file_prefixes=(_PACKAGE,),
            )
        with working_precision(joint.dtype):
            return joint.simulate(rng, {}, (1, count), self._names(), keeps_data=False)

    def marginal(self) -> Target:
        if self.why_not_sampled:
            return self
        with working_precision(self.log_density.dtype):
            joint, start = summed_out(self.log_density, self.start, self.constraints)
        if joint is self.log_density:
            return self
        constraints = {name: self.constraints[name] for name in start}
        return self.replace(log_density=joint, start=start, constraints=constraints)

    def _names(self) -> list[str]:
        joint, variables = self.log_density, self.log_density.variables
        return [
            *dict(variables.latent) | dict.fromkeys(joint.deterministic) | dict(variables.observed)
        ]

    def _check_indices(self) -> None:
        """New inputs may hold the code of a group that the model does not have."""

        def everything(_: None, position: PyTree) -> PyTree:
            params = self.constrain(position)
            return self.log_density.terms(params), self.log_density.values(params)

        position = super().unconstrain(self.start)
        rows = trial_positions(self, position)
        check_new_indices(Program.of(everything, None, position), self, rows)

    def _check_data(self) -> None:
        """A model without its data is fine for predictions, so only its use for sampling warns."""
        if self.why_not_sampled:
            raise ValueError(self.why_not_sampled)
        if given_none := self.log_density.variables.given_none:
            warnings.warn(
                f"obs is None for {listing(list(map(repr, given_none)))}, so it is sampled as a "
                "parameter and no data inform it. Pass the data to from_numpyro, unless you mean "
                "to sample the prior.",
                skip_file_prefixes=(_PACKAGE,),
            )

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
        self._check_data()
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
