"""Checks that the data reach a NumPyro model's sites as its author meant them to."""

import dis
import inspect
import itertools
from types import FrameType
from typing import Any

import numpy as np
import numpyro
from numpyro import distributions

from mcmcjax.core.arrays import namespace
from mcmcjax.core.data import as_array
from mcmcjax.interop.broadcasting import refuse_outer_product


def check_observed(site: dict[str, Any]) -> None:
    name, value, distribution = site["name"], site["value"], site["fn"]
    if np.ma.is_masked(value):
        raise ValueError(
            f"The data of {name!r} are a masked array, whose mask JAX cannot read. Pass "
            "`obs=data.filled(0)` with `obs_mask=~np.ma.getmaskarray(data)`."
        )
    observed, expected = as_array(value).shape, tuple(distribution.shape())
    try:
        scored = np.broadcast_shapes(observed, expected)
    except ValueError:
        raise ValueError(
            f"The data of {name!r} have shape {observed}, but their distribution has {expected}."
        ) from None
    plates = [plate.dim - distribution.event_dim for plate in site["cond_indep_stack"]]
    refuse_outer_product(name, observed, scored, plates)


def mask_of(site: dict[str, Any]) -> Any:
    """Which entries of an observed site's log density count, or None if it has no mask."""
    distribution, mask = site["fn"], None
    wrappers = distributions.MaskedDistribution | distributions.ExpandedDistribution
    while isinstance(distribution, wrappers):
        if isinstance(distribution, distributions.MaskedDistribution):
            mask = distribution._mask if mask is None else mask & distribution._mask
        distribution = distribution.base_dist
    return None if mask is None else namespace(mask).broadcast_to(mask, batch_shape(site))


def batch_shape(site: dict[str, Any]) -> tuple[int, ...]:
    """The shape of an observed site's log density, where its data may outnumber its plates."""
    distribution, shape = site["fn"], as_array(site["value"]).shape
    own = shape[: max(len(shape) - distribution.event_dim, 0)]
    return np.broadcast_shapes(own, distribution.batch_shape)


def was_given_none() -> bool:
    """Whether the call of `numpyro.sample` in progress passes an `obs`, and that is None.

    NumPyro's message is the same as with no `obs` at all, so only the call itself can tell.
    """
    frame, call = inspect.currentframe(), None
    while frame is not None:
        # The outermost is the user's, since `obs_mask` makes further calls.
        call = frame if frame.f_code is numpyro.sample.__code__ else call
        frame = frame.f_back
    if call is None or call.f_back is None or call.f_locals["obs"] is not None:
        return False
    return call.f_locals["obs_mask"] is not None or _passes_obs(call.f_back)


def _passes_obs(caller: FrameType) -> bool:
    instructions = (i for i in dis.get_instructions(caller.f_code) if i.opname != "EXTENDED_ARG")
    so_far = itertools.takewhile(lambda i: i.offset <= caller.f_lasti, instructions)
    *_, before, call = so_far
    if call.opname not in ("CALL", "CALL_KW"):
        return False
    keywords = before.argval if call.opname == "CALL_KW" else ()
    return "obs" in keywords or call.argval - len(keywords) > 2
