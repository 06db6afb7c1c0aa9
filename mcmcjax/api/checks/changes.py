"""Whether a Python function is still the one that brought the chains to where they stand."""

import numpy as np

from mcmcjax.api.backend import Backend
from mcmcjax.api.describe import describe_point
from mcmcjax.core.arrays import take
from mcmcjax.engine.chains import Chains
from mcmcjax.tracing.casts import log_densities


def find_changed_function(backend: Backend, chains: Chains) -> str | None:
    """A sentence on where its value differs, if it does. No trace sees the values that it reads."""
    model, states = backend.model, chains.states
    # A kernel with code of the user's may keep something else under that name.
    holds_it = hasattr(states, "log_density") and model.traced.revision is None
    if not (model.functions and chains.clock and holds_it):
        return None
    now, then = log_densities(model.traced.density, states.position), states.log_density
    backend.restart_count()
    # A map's way there and back costs some digits.
    tolerance = np.finfo(then.dtype).eps ** 0.5
    for chain in np.flatnonzero(~np.isclose(now, then, rtol=tolerance**1.5, atol=100 * tolerance))[
        :1
    ]:
        point = describe_point(model.target, take(states.position, chain))
        return (
            f"the log density was {then[chain]:.10g} at {point}, and now is {now[chain]:.10g}. "
            "Restore the function, read the run with mj.load, or choose another path."
        )
    return None
