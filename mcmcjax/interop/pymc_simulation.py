"""Forward runs of a PyMC model, and its data.

They use PyTensor's own backend. Its JAX backend lacks many samplers, such as the truncated ones.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered
from pymc.pytensorf import constant_fold, extract_obs_data, reseed_rngs
from pytensor.compile import SharedVariable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from mcmcjax.api.each_draw import allocated
from mcmcjax.api.generative import Values
from mcmcjax.core.arrays import PyTree
from mcmcjax.interop.pymc_graphs import quiet_rewrites


class Simulator:
    """Compiles a model once for each choice of variables to give and to draw."""

    def __init__(self, model: Any) -> None:
        self._model, self._functions = model, dict[Any, Any]()

    def __call__(
        self, rng: np.random.Generator, given: Values, shape: tuple[int, ...], names: list[str]
    ) -> Values:
        function, generators = self._function(tuple(given), tuple(names))
        reseed_rngs(generators, int(rng.integers(2**63)))
        inputs = [np.asarray(given[name], self._model[name].dtype) for name in given]
        results: PyTree = None
        for index in np.ndindex(shape):
            try:
                values = function(*(array[(*index, ...)] for array in inputs))
            except NotImplementedError as error:
                cause = str(error).partition("\n")[0]
                raise ValueError(f"PyMC cannot simulate the model: {cause}") from error
            results = results or allocated(shape, list(map(np.asarray, values)))
            for result, value in zip(results, values, strict=True):
                result[index] = value
        return dict(zip(names, results, strict=True))

    @quiet_rewrites()
    def _function(self, given: tuple[str, ...], names: tuple[str, ...]) -> tuple[Any, list[Any]]:
        if (given, names) not in self._functions:
            inputs, outputs = ([self._model[name] for name in each] for each in (given, names))
            for rv in set(ancestors(outputs, inputs)).intersection(self._model.free_RVs):
                if isinstance(rv.owner.op, pm.Flat | pm.HalfFlat) and rv not in inputs:
                    raise ValueError(f"{rv.name!r} cannot be drawn from: its prior is improper.")
            function, updates = pm.compile(
                inputs, outputs, random_seed=False, return_updates=True, on_unused_input="ignore"
            )
            self._functions[given, names] = function, list(updates)
        return self._functions[given, names]


def unsimulated(model: Any) -> tuple[str, ...]:
    """The parts of the density that PyMC's forward runs ignore."""
    ordered = (rv for rv in model.free_RVs if isinstance(model.rvs_to_transforms[rv], Ordered))
    return (
        *(f"the potential {potential.name!r}" for potential in model.potentials),
        *(f"the ordering of {rv.name!r}" for rv in ordered),
    )


def constant_data(model: Any) -> tuple[Values, Values]:
    """The observed values, with None for one that is computed, and the other `pm.Data`."""
    observed = {rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs}
    sources = set(ancestors(observed.values()))
    others = {data.name: data for data in model.data_vars if data not in sources}
    return (
        {name: _value(variable) for name, variable in observed.items()},
        {name: _value(variable) for name, variable in others.items()},
    )


def _value(variable: Any) -> np.ndarray | None:
    try:
        return np.array(extract_obs_data(variable))
    except TypeError:
        return None


def stale_data(model: Any) -> dict[str, tuple[np.ndarray, tuple[int, ...]]]:
    """The data and the new shape of each observed variable that `pm.set_data` has resized."""
    stale = {}
    for rv in model.observed_RVs if model.data_vars else ():
        if None not in rv.type.shape or (data := _value(model.rvs_to_values[rv])) is None:
            continue
        shape = _shape(rv)
        axes = zip(shape or (), data.shape, rv.type.shape, strict=False)
        if shape and any(new != old and fixed is None for new, old, fixed in axes):
            stale[rv.name] = data, shape
    return stale


def _shape(rv: Any) -> tuple[int, ...] | None:
    """The shape with the data as they are now, unless only a run could tell it."""
    shared = (v for v in ancestors([rv]) if isinstance(v, SharedVariable) and hasattr(v, "ndim"))
    values: dict[Any, Any] = {v: v.type.make_constant(v.get_value(borrow=True)) for v in shared}
    shape = pt.as_tensor(rv, allow_xtensor_conversion=True).shape
    (shape,) = constant_fold([graph_replace(shape, values, strict=False)], False)
    return tuple(map(int, shape)) if isinstance(shape, np.ndarray) else None
