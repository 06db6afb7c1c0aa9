"""The model of each data set, traced only once for those that differ in their arrays alone."""

import dataclasses
from collections import deque
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from mcmcjax.api.model import Model, Source, traceable_models
from mcmcjax.core.arrays import PyTree, is_continuous, rebuild
from mcmcjax.tracing import casts
from mcmcjax.tracing.program import Program

_MOST_FORMS = 16


class Models:
    """Gives models in the widest precision that their code and the device allow."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype
        # Forms that differ in a static value have one hash, so a dict would take quadratic time.
        self._latest: deque[tuple[Hashable, Model]] = deque(maxlen=_MOST_FORMS)

    def of(self, source: Source) -> Model:
        key = form_of((source.target, source.position))
        for form, model in self._latest:
            if form == key:
                return _with_other_arrays(model, source)
        model = max(traceable_models(source, self._dtype), key=lambda each: each.dtype.itemsize)
        leaves = jax.tree.leaves(model.target)
        if can_share(model) and len(set(map(id, leaves))) == len(leaves):
            self._latest.appendleft((key, model))
        return model


def can_share(model: Model) -> bool:
    """Whether a model can join a batch: it calls no Python, and needs no check against float64."""
    return not (model.uses_float32 or model.traced.density.has_callback() or model.traced.revision)


def form_of(tree: PyTree) -> Hashable:
    """All of a pytree but the values of its leaves."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((np.shape(leaf), np.result_type(leaf)) for leaf in leaves)


def _with_other_arrays(model: Model, source: Source) -> Model:
    leaves = [
        np.array(leaf, model.dtype if is_continuous(leaf) else None)
        for leaf in jax.tree.leaves(source.target)
    ]
    target = rebuild(source.target, leaves)
    # A program's inputs are the very arrays of the target that it was traced for.
    own = dict(zip(map(id, jax.tree.leaves(model.target)), leaves, strict=True))

    def rebound(program: Program | None) -> Any:
        return program and program.with_arrays(inputs=tuple(own[id(old)] for old in program.inputs))

    traced = model.traced.with_arrays(
        density=rebound(model.traced.density),
        gradient=rebound(model.traced.gradient),
        source=model.traced.source.replace(constraints=target.constraints),
    )
    return dataclasses.replace(
        model,
        source=dataclasses.replace(source, target=target),
        traced=traced,
        recorded=rebound(model.recorded),
        exact=traced.density,
        rounded=casts.already_rounded(source.target, traced.density),
    )
