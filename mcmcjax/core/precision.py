"""JAX's precision settings, held for the length of a call and then left as they were."""

from contextlib import AbstractContextManager
from typing import Any

import jax


def full_matmul_precision() -> AbstractContextManager[Any]:
    """Multiply float32 matrices in float32, unless the user chose a precision.

    GPUs default to TF32 and TPUs to bfloat16, whose errors spoil a density such as `X @ beta`.
    """
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return jax.default_matmul_precision(chosen or "highest")
