"""One forward run of a NumPyro model, in which the observed sites are drawn too."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from mcmcjax.api.generative import Values
from mcmcjax.core.arrays import Array
from mcmcjax.core.data import as_array
from mcmcjax.interop.numpyro_observations import batch_shape
from mcmcjax.interop.numpyro_sites import SCAN_STEP, Site, holds_data, is_latent


def simulated(
    model: Callable[[], Any],
    words: Array,
    given: Values,
    shapes: dict[str, tuple[int, ...]],
    keeps_data: bool,
) -> dict[str, Site]:
    """The trace with the latent values given. A series shorter than in `shapes` is continued."""

    def value(site: Site) -> Array | None:
        if not (is_latent(site) or (holds_data(site) and not keeps_data)):
            return None
        if (name := site["name"]) not in given:
            return _draw(words, site)
        if (series := given[name]).shape == shapes[name]:
            return series
        step = site["infer"][SCAN_STEP]
        known = series.at[step].get(mode="clip")
        return jnp.where(step < len(series), known, _draw(words, site))

    return handlers.trace(handlers.substitute(model, substitute_fn=value)).get_trace()


def _draw(words: Array, site: Site) -> Array:
    name, distribution, shape = site["name"], site["fn"], site["kwargs"]["sample_shape"]
    if site["is_observed"]:
        distribution, shape = distribution.expand(batch_shape(site)), ()

    def sample(generator: str) -> Array:
        key = jax.random.wrap_key_data(jnp.asarray(words), impl=generator)
        key = jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))
        step = site["infer"].get(SCAN_STEP)
        return distribution.sample(key if step is None else jax.random.fold_in(key, step), shape)

    # Philox compiles and runs faster on a CPU, but JAX's Poisson sampler takes only Threefry.
    for generator in "philox4x32", "threefry2x32":
        try:
            drawn = jnp.asarray(sample(generator))
        except NotImplementedError:
            continue
        if site["is_observed"] and site["infer"].get(SCAN_STEP) is not None:
            # The value may enter the loop's carry, whose dtype was set by the data.
            return drawn.astype(jnp.result_type(drawn, as_array(site["value"])))
        return drawn
    raise ValueError(
        f"The site {name!r} cannot be drawn from: its distribution is improper, or has a density "
        "and no `sample`."
    )
