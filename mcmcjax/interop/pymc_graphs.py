"""PyTensor graphs as JAX functions.

`pymc.sampling.jax` does this too, but importing it asks XLA for 100 CPU devices, and it drops the
checks that give invalid parameters zero density.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable, mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from mcmcjax.api.generative import Values
from mcmcjax.interop.pymc_checks import check_entry_by_entry
from mcmcjax.interop.pymc_ops import translated
from mcmcjax.interop.pymc_tails import stabilise_tails

_UNTRANSLATABLE = (NotImplementedError, IndexError, TypeError, ValueError)


@contextlib.contextmanager
def quiet_rewrites() -> Iterator[None]:
    """Keep PyTensor from logging a traceback for each rewrite that fails and is skipped.

    An index out of range fails every attempt to fold constants, and is reported once elsewhere.
    """
    with pytensor.config.change_flags(on_opt_error="ignore"):
        yield


class JaxFunction:
    """From the values of named inputs to those of named outputs, in JAX's current precision."""

    def __init__(
        self, inputs: dict[str, Any], outputs: dict[str, Any], check_bounds: bool = True
    ) -> None:
        self._inputs, self._outputs, self._check_bounds = inputs, _frozen(outputs), check_bounds
        self._functions: dict[Any, Callable[..., Any]] = {}

    def __call__(self, values: Values) -> Values:
        if not self._outputs:
            return {}
        return dict(zip(self._outputs, self._evaluate(values, summed=False), strict=True))

    def total(self, values: Values) -> Any:
        """The sum of all entries of all outputs, which PyTensor can simplify as a whole."""
        return self._evaluate(values, summed=True)[0]

    def shapes(self, values: Values) -> dict[str, tuple[int, ...]]:
        """The shape of each output, from its type if PyTensor knows them all."""
        shapes = {name: output.type.shape for name, output in self._outputs.items()}
        if any(None in shape for shape in shapes.values()):
            return {name: output.shape for name, output in jax.eval_shape(self, values).items()}
        return shapes

    def _evaluate(self, values: Values, summed: bool) -> list[Any]:
        arguments = [jnp.asarray(values[name]) for name in self._inputs]
        try:
            return self._run(tuple(self._outputs), summed, arguments)
        except _UNTRANSLATABLE:
            for name in self._outputs:
                try:
                    jax.eval_shape(lambda a, name=name: self._run((name,), summed, a), arguments)
                except _UNTRANSLATABLE as error:
                    raise ValueError(
                        f"PyTensor cannot express this model in JAX, because of {name!r}: {error}"
                    ) from error
            raise

    def _run(self, names: tuple[str, ...], summed: bool, arguments: list[Any]) -> list[Any]:
        shapes = tuple(argument.shape for argument in arguments)
        key = names, summed, shapes, jax.enable_x64.value
        with warnings.catch_warnings():
            # PyTensor warns that it skips assertions and JAX that it uses float32. Both are meant.
            warnings.filterwarnings("ignore", "Skipping .* Op|Explicitly requested dtype")
            if key not in self._functions:
                self._functions[key] = translated(self._graph(names, summed, shapes))
            return list(map(jnp.asarray, self._functions[key](*arguments)))

    @quiet_rewrites()
    def _graph(self, names: tuple[str, ...], summed: bool, shapes: tuple[Any, ...]) -> Any:
        outputs = [self._outputs[name] for name in names]
        outputs = [pt.add(*(output.sum() for output in outputs))] if summed else outputs
        # With every shape known, the lengths of scans and slices fold to the constants JAX needs.
        inputs = {
            variable: variable.type.clone(shape=shape)()
            for variable, shape in zip(self._inputs.values(), shapes, strict=True)
        }
        graph = FunctionGraph(list(inputs.values()), clone_replace(outputs, inputs), clone=True)
        stabilise_tails(graph)
        if self._check_bounds and not summed:
            check_entry_by_entry(graph)
        checks = (
            "check_parameter_to_ninf_switch" if self._check_bounds else "remove_check_parameter"
        )
        mode.JAX.including(f"local_{checks}").optimizer.rewrite(graph)
        return graph


def _frozen(outputs: dict[str, Any]) -> dict[str, Any]:
    """The outputs as plain tensors, with each shared variable fixed at its present value."""
    constants: dict[Any, Any] = {}
    for name, output in outputs.items():
        for variable in graph_inputs([output]):
            if isinstance(variable.type, RandomType):
                raise ValueError(
                    f"{name!r} draws random numbers, as pm.Minibatch and pm.Simulator do. "
                    "MCMC needs an exact function of the parameters and all of the data."
                )
            if isinstance(variable, SharedVariable):
                constants[variable] = pt.constant(variable.get_value())
    tensors = [pt.as_tensor(output, allow_xtensor_conversion=True) for output in outputs.values()]
    return dict(zip(outputs, clone_replace(tensors, replace=constants), strict=True))
