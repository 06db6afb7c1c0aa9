"""Calculations during an import, compiled so that new data of the same shape compile nothing."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax

from mcmcjax.core.arrays import PyTree, rebuild

_MOST_PROGRAMS = 64
# These programs run a few times, so compiling them is all of their cost.
_QUICKLY = {"xla_backend_optimization_level": 0}
_programs: dict[bytes, Any] = {}


def compiled(function: Callable[..., PyTree], *example: PyTree) -> Callable[..., PyTree]:
    """A function for arguments like the example, with NumPy results."""
    traced, result = jax.make_jaxpr(function, return_shape=True)(*example)
    on_arrays = jax.jit(lambda consts, leaves: jax.core.eval_jaxpr(traced.jaxpr, consts, *leaves))
    lowered = on_arrays.lower(traced.consts, jax.tree.leaves(example))
    text = lowered.as_text()
    key = hashlib.sha256(text.encode()).digest()
    # The text does not tell one Python callback from another.
    program = _programs.pop(key, None) if "callback" not in text else None
    program = _programs[key] = program or lowered.compile(_QUICKLY)
    if len(_programs) > _MOST_PROGRAMS:
        del _programs[next(iter(_programs))]

    def call(*arguments: PyTree) -> PyTree:
        outputs = program(traced.consts, jax.tree.leaves(arguments))
        return rebuild(result, jax.device_get(outputs))

    return call
