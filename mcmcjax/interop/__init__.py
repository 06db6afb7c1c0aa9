"""Models written for other libraries, as targets. Each library loads when it is first needed."""

from collections.abc import Callable
from typing import Any

from mcmcjax.core.extras import require
from mcmcjax.interop.function import from_function
from mcmcjax.interop.imported import ImportedTarget
lazy from mcmcjax.interop.numpyro_model import import_model as import_numpyro_model
lazy from mcmcjax.interop.pymc_model import import_model as import_pymc_model

__all__ = ["ImportedTarget", "from_function", "from_numpyro", "from_pymc"]


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ImportedTarget:
    """The posterior of a NumPyro model that is called as `model(*args, **kwargs)`.

    The model gets a copy of its arguments, with the types that they have here. New arrays of the
    same shape compile nothing.
    """
    require("numpyro", extra="numpyro")
    return import_numpyro_model(model, args, kwargs)


def from_pymc(model: Any = None) -> ImportedTarget:
    """The posterior of a PyMC model, by default that of the enclosing `with` block.

    The target keeps the values that `pm.Data` has now: import again after `pm.set_data`.
    """
    require("pymc", extra="pymc")
    return import_pymc_model(model)
