"""A bound on how much compiled code is kept, for a loop that makes a new model in each pass."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

MOST_MODELS = 128
_functions: list[Any] = []
_models: set[Hashable] = set()


def per_model(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a function that is compiled again for each model."""
    _functions.append(jitted := jax.jit(function, **options))
    return jitted


def note(model: Hashable) -> None:
    """Count a model. Past `MOST_MODELS`, clear our compiled functions, but not the user's."""
    if model not in _models and len(_models) >= MOST_MODELS:
        _models.clear()
        for function in _functions:
            function.clear_cache()
    _models.add(model)
