"""Loops whose length differs between chains, kept cheap under `vmap`."""

import jax

from mcmcjax.core.arrays import Array


@jax.custom_batching.custom_vmap
def any_chain(flag: Array) -> Array:
    """The flag itself; under `vmap`, whether it holds for any chain, as one shared value.

    A loop on a shared condition keeps its counters shared, and is spared a select over its whole
    state in every pass. Its body must then leave the result of a finished chain alone.
    """
    return flag


@any_chain.def_vmap
def _any_of_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_chain(flags.any()), False
