"""Saving a fit after the fact, and giving a loaded one its target back."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from mcmcjax.api.call import Call
from mcmcjax.api.checkpoint import restore
from mcmcjax.api.checks.changes import find_changed_function
from mcmcjax.api.each_draw import each_draw, precision_of
from mcmcjax.api.fit import UNFINISHED, Fit
from mcmcjax.api.generative import GenerativeTarget
from mcmcjax.api.identity import identity
from mcmcjax.api.model import Source, traceable_models
from mcmcjax.api.sample import as_target, extendable_fit
from mcmcjax.api.sampler import Sampler
from mcmcjax.api.settings import Length, Settings
from mcmcjax.api.starts import Starts
from mcmcjax.api.storage import CODEC, checkpoint_of, plain_seed, release
from mcmcjax.core.arrays import PyTree, evenly_spaced, take
from mcmcjax.core.kernel import Kernel, check_kernel
from mcmcjax.core.precision import working_precision
from mcmcjax.core.target import Target
from mcmcjax.store import Checkpoint, Store

_MISFITS = (TypeError, ValueError, LookupError, AttributeError)
_ADVICE = (
    "Pass what was sampled: the imported model with the same inputs, or mj.Target(log_density, "
    "data, constraints), and init= if that had classes of yours. New inputs go to fit.predict."
)


def save(fit: Fit, path: Any) -> None:
    """The store that `sample(..., store=path)` would have written."""
    store = Store(path, CODEC)
    if sampler := fit._sampler:
        with sampler.settings.scope(sampler.model.dtype):
            run = identity(sampler.model, sampler.starts, sampler.settings)
    else:
        chains = len(next(iter(jax.tree.leaves(fit.draws)), [None]))
        run = {"release": release(), "model": None, "chains": chains, "seed": plain_seed(fit.seed)}
    checkpoint = checkpoint_of(fit)
    if jax.process_index() == 0:
        store.save(run, checkpoint, finished=UNFINISHED not in fit.problems)


def reopened(
    fit: Fit,
    stored: dict[str, Any],
    checkpoint: Checkpoint,
    target: Any,
    init: PyTree,
    kernel: Kernel | None,
    observe: Callable[[PyTree], PyTree] | None,
) -> Fit:
    """A loaded fit with its target, and with its sampler if that can be made again."""
    target = as_target(target, None, None)
    if kernel is not None:
        check_kernel(kernel)
    if not isinstance(call := (checkpoint.state or {}).get("call"), Call):
        reason = f"it was written by {stored['release']}, and this is {release()}"
        reason = reason if stored["release"] != release() else "it has no state of a sampler"
        return _read_only(fit, _matched_by_density(fit, target), reason)

    if isinstance(target, GenerativeTarget) and isinstance(call.form, dict):
        target = target if set(target.init) == set(call.form) else target.marginal()
    settings = Settings(
        Length(*(stored[name] for name in Length._fields)),
        seed=fit.seed,
        progress=None,
        devices=None,
        **{name: stored[name] for name in ("warmup", "thin", "keep", "reparameterize")},
    )
    with settings.scope():
        try:
            like = None if init is None else Starts.of(target, init, None, None).positions
            starts = call.starts(stored["chains"], like)
            moves = call.rebuilt_kernel() if kernel is None else kernel
            source = Source(target, moves, observe, take(starts.positions, 0))
            # A run that left float32 behind is known by its first model.
            dtypes = dict.fromkeys([stored["dtype"], checkpoint.state["dtype"]])
            first, *later = (traceable_models(source, dtype)[0] for dtype in dtypes)
        except _MISFITS as error:
            raise ValueError(
                f"The target does not take the stored parameters ({error!r}). {_ADVICE}"
            ) from error
        with settings.scope(first.dtype):
            found = json.loads(json.dumps(identity(first, starts, settings)))
        given = {"model": target, "data": target, "kernel": kernel, "observe": observe}
        differing = [name for name in given if found[name] != stored[name]]
        if wrong := [name for name in differing if given[name] is not None]:
            raise ValueError(f"The stored run differs in {', '.join(wrong)}. {_ADVICE}")
        if differing:
            missing = " and ".join(f"{name}=" for name in differing)
            return _read_only(fit, first.target, f"mj.load needs its {missing} for that")

        model = (later or [first])[0]
        with settings.scope(model.dtype):
            sampler = Sampler(model, starts, settings)
            restore(sampler, checkpoint.state["run"], checkpoint.groups)
            if cause := find_changed_function(sampler.backend, sampler.run.chains):
                raise ValueError(f"The stored run is of another model: {cause}")
            return dataclasses.replace(extendable_fit(sampler, None), cost=fit.cost)


def _read_only(fit: Fit, target: Target, reason: str) -> Fit:
    return dataclasses.replace(fit, target=target, _extend=functools.partial(_refuse, reason))


def _refuse(reason: str, *_: Any) -> NoReturn:
    raise ValueError(f"This stored run cannot go on: {reason}.")


def _matched_by_density(fit: Fit, target: Target) -> Target:
    """The target, if it has the stored density at some draws. That holds in any release."""
    if fit.draws is None or not fit._has_variables or not fit._length:
        return target
    if _has_stored_density(fit, target):
        return target
    if isinstance(target, GenerativeTarget) and _has_stored_density(
        fit, summed := target.marginal()
    ):
        return summed
    raise ValueError(f"The target does not have the stored density at the stored draws. {_ADVICE}")


def _has_stored_density(fit: Fit, target: Target) -> bool:
    draws, stats = evenly_spaced(take((fit.draws, fit.stats), slice(1)), 16, axis=1)
    dtype = precision_of(draws)
    with working_precision(dtype):
        try:
            positions = target.unconstrain(draws)
            densities = each_draw(type(target).__call__, target, positions)
        except _MISFITS as error:
            raise ValueError(
                f"The target does not take the stored draws ({error!r}). {_ADVICE}"
            ) from error
        # The density also has a term for any auxiliary variable, which the draws do not hold.
        twins = target.redrawn(positions, np.random.default_rng(0))
    if "lp" not in stats or not jax.tree.all(jax.tree.map(np.array_equal, positions, twins)):
        return True
    tolerance = np.finfo(dtype).eps ** 0.5
    return bool(np.isclose(densities, stats["lp"], tolerance, 10 * tolerance).mean() > 0.5)
