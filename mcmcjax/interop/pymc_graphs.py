"""PyTensor graphs as JAX functions.

`pymc.sampling.jax` does this too, but importing it asks XLA for 100 CPU devices, and it drops the
checks that give invalid parameters zero density.
"""

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import pytensor.tensor as pt
from pytensor.compile import SharedVariable, mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from mcmcjax.interop.imported import Values


def jax_function(
    inputs: dict[str, Any], outputs: dict[str, Any], check_bounds: bool = True
) -> Callable[[Values], Values]:
    """From the values of named inputs to those of named outputs, in JAX's current precision."""
    convert = _jax_backend().jax_funcify
    graph = FunctionGraph(list(inputs.values()), _frozen(outputs), clone=True)
    checks = "check_parameter_to_ninf_switch" if check_bounds else "remove_check_parameter"
    mode.JAX.including(f"local_{checks}").optimizer.rewrite(graph)

    # Under `jit` the graph is converted and traced once for each precision.
    @jax.jit
    def evaluate(arguments: Sequence[Any]) -> Sequence[Any]:
        with warnings.catch_warnings():
            # Assertions cannot run under `jit`, and float32, when chosen, is meant.
            warnings.filterwarnings("ignore", "Skipping .* Op|Explicitly requested dtype")
            try:
                with jax.ensure_compile_time_eval():  # some constants are shapes
                    function = convert(graph)
                return [jnp.asarray(output) for output in function(*arguments)]
            except NotImplementedError as error:
                raise ValueError(f"PyTensor cannot express this model in JAX: {error}") from error

    return lambda values: dict(zip(outputs, evaluate([values[n] for n in inputs]), strict=True))


def _frozen(outputs: dict[str, Any]) -> list[Any]:
    """The outputs with each shared variable fixed at its present value."""
    constants: dict[Any, Any] = {}
    for name, output in outputs.items():
        for variable in graph_inputs([output]):
            if isinstance(variable.type, RandomType):
                raise ValueError(
                    f"{name} draws random numbers, as pm.Minibatch and pm.Simulator do. "
                    "MCMC needs an exact function of the parameters and all of the data."
                )
            if isinstance(variable, SharedVariable):
                constants[variable] = pt.constant(variable.get_value())
    return list(clone_replace(list(outputs.values()), replace=constants))


@functools.cache
def _jax_backend() -> Any:
    """PyTensor's JAX backend, without the switch to float64 that importing it makes globally."""
    before = jax.enable_x64.get_global()
    try:
        return importlib.import_module("pytensor.link.jax.dispatch")
    finally:
        jax.config.update("jax_enable_x64", before)
