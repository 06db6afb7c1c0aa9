"""The model of each data set, traced only once for those that differ in their arrays alone."""

import dataclasses
from collections import deque
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from mcmcjax.api.model import Model, Source, traceable_models
from mcmcjax.core.arrays import PyTree, is_continuous, rebuild
from mcmcjax.core.precision import working_precision
from mcmcjax.tracing import casts
from mcmcjax.tracing.fingerprint import fingerprint
from mcmcjax.tracing.indices import has_indices
from mcmcjax.tracing.jaxprs import forms
from mcmcjax.tracing.program import Code, Program
from mcmcjax.tracing.target import TracedTarget

_MOST_FORMS = 16


class Models:
    """Gives models in the widest precision that their code and the device allow."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype
        # Forms that differ in a static value have one hash, so a dict would take quadratic time.
        self._latest: deque[tuple[Hashable, Model]] = deque(maxlen=_MOST_FORMS)

    def checked(self, source: Source) -> tuple[Model, bool]:
        """The model, and whether its indices must be checked again wherever the chains go."""
        key = _form_of((source.target, source.position))
        for form, model in self._latest:
            if form == key:
                own = _with_other_arrays(model, source)
                # The other checks read nothing that differs between the two.
                reads_data = has_indices(own.traced.density) or own.traced.gradient
                return own, bool(reads_data) and _check(own)
        model = max(traceable_models(source, self._dtype), key=lambda each: each.dtype.itemsize)
        leaves = jax.tree.leaves(model.target)
        if can_share(model) and len(set(map(id, leaves))) == len(leaves):
            self._latest.appendleft((key, model))
        return model, _check(model)


def _check(model: Model) -> bool:
    with working_precision(model.dtype):
        return model.check()


def can_share(model: Model) -> bool:
    """Whether a model can join a batch: it calls no Python, and needs no check against float64."""
    return not (model.uses_float32 or model.traced.density.has_callback() or model.traced.revision)


def alike(models: dict[int, Model], least: int) -> list[dict[int, TracedTarget]]:
    """The models' targets in groups of one program, without the groups of fewer than `least`."""

    def by_form(targets: dict[int, TracedTarget]) -> list[dict[int, TracedTarget]]:
        groups: dict[Hashable, dict[int, TracedTarget]] = {}
        for index, target in targets.items():
            form = target.density.code, _form_of((target, models[index].source.position))
            groups.setdefault(form, {})[index] = target
        return list(groups.values())

    groups = by_form({index: model.traced for index, model in models.items()})
    # A number that NumPy or pandas computed from the data is part of the traced code.
    opened = {
        index: target.with_arrays(density=_with_numbers_captured(target.density))
        for group in groups
        if len(group) < least
        for index, target in group.items()
    }
    return [group for group in groups + by_form(opened) if len(group) >= least]


def _with_numbers_captured(program: Program) -> Program:
    """The same function, with each real number in its outermost code as a captured array."""
    jaxpr, numbers = program.code.jaxpr, {}

    def opened(atom: Any) -> Any:
        if not (isinstance(atom, Literal) and is_continuous(atom.aval)):
            return atom
        numbers[variable := Var(atom.aval)] = np.array(atom.val, forms([atom])[0].dtype)
        return variable

    equations = [each.replace(invars=list(map(opened, each.invars))) for each in jaxpr.eqns]
    count = len(program.constants)
    invars = [*jaxpr.invars[:count], *numbers, *jaxpr.invars[count:]]
    jaxpr = jaxpr.replace(eqns=equations, invars=invars)
    code = Code(jaxpr, fingerprint(jaxpr), program.code.result)
    return Program(code, program.inputs, (*program.captured, *numbers.values()))


def _form_of(tree: PyTree) -> Hashable:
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
