"""Models written for other libraries, as targets. Each library loads when it is first needed."""

from collections.abc import Callable
from typing import Any

from mcmcjax.core.extras import require
from mcmcjax.interop.imported import ImportedTarget

__all__ = ["ImportedTarget", "from_numpyro", "from_pymc"]


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ImportedTarget:
    """The posterior of a NumPyro model that is called as `model(*args, **kwargs)`.

    Arrays and floats among the arguments are traced, so new data of the same shape compile
    nothing. A model that needs their values, as NumPy does, gets them as they are.
    """
    require("numpyro", extra="numpyro")
    from mcmcjax.interop.numpyro_model import import_model

    return import_model(model, args, kwargs)


def from_pymc(model: Any = None) -> ImportedTarget:
    """The posterior of a PyMC model, by default that of the enclosing `with` block.

    The target keeps the values that `pm.Data` has now: import again after `pm.set_data`.
    """
    require("pymc", extra="pymc")
    from mcmcjax.interop.pymc_model import import_model

    return import_model(model)
