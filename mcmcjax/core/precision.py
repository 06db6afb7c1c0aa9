"""JAX's precision settings, held for the length of a call and then left as they were."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")


def platform() -> str:
    """The kind of device that runs the chains: "cpu", "gpu" or "tpu"."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def full_matmul_precision() -> AbstractContextManager[Any]:
    """Multiply float32 matrices in float32, unless the user chose a precision.

    GPUs default to TF32 and TPUs to bfloat16, whose errors spoil a density such as `X @ beta`.
    A CPU is exact already, and asking for it there only turns off its fastest routines.
    """
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return jax.default_matmul_precision(chosen or (None if platform() == "cpu" else "highest"))


@contextlib.contextmanager
def working_precision(dtype: np.dtype) -> Iterator[None]:
    """Work in `dtype`. Wild proposals overflow by design, so NumPy stays quiet about it."""
    with jax.enable_x64(dtype == FLOAT64), full_matmul_precision(), np.errstate(all="ignore"):
        yield
