"""PyTensor's operations in JAX: its own translations, with the gaps filled and safe gradients."""

import contextvars
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import pytensor
import pytensor.scalar as ps
from pymc.distributions.dist_math import SplineWrapper
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.link.utils import fgraph_to_python
from pytensor.tensor.elemwise import Elemwise

from mcmcjax.interop.incomplete import logit_betainc
from mcmcjax.interop.pymc_tails import LogOdds
from mcmcjax.interop.slopes import with_finite_slopes

_CONSTANT_SLOPE = (ps.Add, ps.Sub, ps.Neg, ps.Switch, ps.Cast, ps.Second, ps.Identity)
_is_importing = contextvars.ContextVar("is_importing", default=False)


def translated(graph: Any) -> Callable[..., Any]:
    """A `FunctionGraph` as a function, with its constants in JAX's current precision."""
    # Some constants are shapes, which must not be traced.
    with _is_importing.set(True), jax.ensure_compile_time_eval():
        return _backend().jax_funcify(graph)


def _operation(op: Any, node: Any, **options: Any) -> Callable[..., Any]:
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, LogOdds):
        return with_finite_slopes(op.scalar_op.function, is_costly=True)
    # A linear spline, as pm.Interpolated makes, has one coefficient for each knot.
    if isinstance(op, SplineWrapper) and op.spline.ext == 1:
        knots, heights = op.spline.get_knots(), op.spline.get_coeffs()
        if len(knots) == len(heights):
            return functools.partial(jnp.interp, xp=knots, fp=heights, left=0.0, right=0.0)
    function = _backend().jax_funcify(op, node=node, **options)
    if not isinstance(op, Elemwise) or isinstance(op.scalar_op, _CONSTANT_SLOPE):
        return function
    if isinstance(op.scalar_op, ps.BetaInc):
        return with_finite_slopes(lambda *a: jax.nn.sigmoid(logit_betainc(*a)), is_costly=True)
    is_real = len(node.outputs) == 1 and node.outputs[0].dtype.startswith("float")
    return with_finite_slopes(function) if is_real else function


@functools.cache
def _backend() -> Any:
    """PyTensor's JAX backend, which translates by the rules above only during an import."""
    before = jax.enable_x64.get_global()
    try:
        backend = importlib.import_module("pytensor.link.jax.dispatch")
        was_switched = jax.enable_x64.get_global() != before
    finally:
        jax.config.update("jax_enable_x64", before)
    original = backend.jax_funcify.dispatch(AbstractFunctionGraph)

    # PyTensor translates a scan's body through this registry, so our rules must be registered.
    @backend.jax_funcify.register(AbstractFunctionGraph)
    def translate(graph: Any, node: Any = None, **options: Any) -> Any:
        nonlocal was_switched
        if _is_importing.get():
            convert = backend.jax_typify
            return fgraph_to_python(graph, _operation, type_conversion_fn=convert, **options)
        if was_switched:
            # PyMC's own JAX samplers count on the precision that loading the backend had set.
            jax.config.update("jax_enable_x64", pytensor.config.floatX == "float64")
            was_switched = False
        return original(graph, node, **options)

    return backend
