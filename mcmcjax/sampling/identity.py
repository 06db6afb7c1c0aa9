"""What makes two calls the same run, so that only the same call resumes a store."""

import hashlib
from typing import Any

import jax
import numpy as np

from mcmcjax.core.arrays import PyTree, cast_floats, take
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.version import VERSION
from mcmcjax.sampling.inputs.model import Model, working_precision
from mcmcjax.sampling.inputs.starts import Starts
from mcmcjax.sampling.records.record import recorded
from mcmcjax.sampling.settings import Settings
from mcmcjax.sampling.storage import plain_seed


def identity(
    model: Model, kernel: Kernel | None, starts: Starts, settings: Settings
) -> dict[str, Any]:
    """Plain values by the name of the argument. Functions count by what they compute."""
    target, position = model.target, cast_floats(take(starts.positions, 0), model.dtype)

    def transition(kernel: Kernel, target: Any, position: PyTree) -> Any:
        return kernel.step(
            jax.random.key(0),
            target,
            kernel.init(target, position),
        )

    def observed(target: Any, position: PyTree) -> Any:
        return recorded(settings.observe, target, target.constrain(position))

    with working_precision(model.dtype):
        return {
            "release": f"mcmcjax {VERSION}, JAX {jax.__version__}",
            "model": _digest(_program(lambda t, u: t(u), target, position), target.constraints),
            "data": _digest("", target.data),
            "kernel": kernel and _digest(_program(transition, kernel, target, position), kernel),
            "observe": _digest(_program(observed, target, position)),
            "starts": _digest(f"{starts.disperse}{Layout.of(position).labels()}", starts.positions),
            "chains": starts.count,
            "seed": plain_seed(settings.seed),
            "dtype": model.dtype.name,
            **{name: getattr(settings, name) for name in ("warmup", "thin", "keep")},
            **settings.length._asdict(),
        }


def _program(function: Any, *arguments: PyTree) -> str:
    """The computation as text, with the arrays that the function captures written out."""
    return jax.jit(function).lower(*arguments).as_text()


def _digest(text: str, arrays: PyTree = None) -> str:
    digest = hashlib.sha256(text.encode())
    for leaf in map(np.asarray, jax.tree.leaves(arrays)):
        digest.update(f"{leaf.dtype}{leaf.shape}".encode())
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()
