"""A discrete variable summed out of a model's density, and drawn again given the parameters.

Each entry of each term must depend on one entry of the variable, its *cell*, as in a mixture. The
model then runs once for each value, with all entries set to it. Or a term may also depend on the
entry before its cell along one axis, as in a hidden Markov model. The model then runs once for each
pair of values, set at the even and the odd steps. Several variables are summed one inside another.
"""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.api.generative import Data, Values
from mcmcjax.core.arrays import Array, PyTree, is_continuous
from mcmcjax.core.constraint import Integer
from mcmcjax.core.noise import Noise, threefry
from mcmcjax.interop import markov
from mcmcjax.interop.dependence import spans
from mcmcjax.interop.evaluation import compiled
from mcmcjax.interop.joint import Joint, unconstrained_name

_MOST_RUNS = 4096  # of the model, in one evaluation of the density
# Gibbs runs the model for each entry, so it is far cheaper than a sum of more runs an entry.
_MOST_RUNS_PER_ENTRY = 32

# For each term, the flat index of each entry's cell, or None if entry i has cell i.
type Cells = dict[str, np.ndarray | None]


def summed_out(joint: Joint, start: Values, constraints: Values) -> tuple[Joint, Values]:
    """The joint without the discrete variables that can be summed out, and its start."""
    if not any(map(is_continuous, start.values())):
        return joint, start
    finite = [
        n for n, c in constraints.items() if isinstance(c, Integer) and c.count and n in start
    ]
    # Children come first: once a group's label is summed out, its rows' labels are coupled.
    finite = [name for name, _ in reversed(joint.variables.latent) if name in finite]
    runs = 1
    for name in sorted(finite, key=lambda name: -start[name].size):
        is_marked, size = name in joint.variables.enumerated, start[name].size
        most = (_MOST_RUNS if is_marked else min(_MOST_RUNS, _MOST_RUNS_PER_ENTRY * size)) // runs
        if constraints[name].count > most:
            continue
        summed = Summed.of(joint, start, name, constraints[name])
        rest = {key: value for key, value in start.items() if key != name}
        if summed and summed.runs <= most and _has_gradient(summed, rest):
            joint, start, runs = summed, rest, runs * summed.runs
    return joint, start


class Summed(Joint):
    """A joint with one variable fewer, which is among its deterministic ones."""

    inner: Joint
    name: str
    shape: tuple[int, ...]
    lower: int
    count: int
    time_axis: int | None
    cells: Cells  # of the terms that depend on the variable
    observed_cells: Cells

    @classmethod
    def of(cls, inner: Joint, start: Values, name: str, support: Integer) -> Self | None:
        """None if the terms tie the variable's entries together in some other way."""

        def parts(params: Values) -> tuple[Values, Values, Values]:
            values = inner.values(params) if inner.transformed else {}
            return *inner.scores(params), {key: values[key] for key, _ in inner.transformed}

        shape, (terms, scores, supports) = start[name].shape, spans(parts, start, name)
        terms, scores = ({k: span for k, span in each.items() if span} for each in (terms, scores))
        every = [*terms.values(), *scores.values()]
        widths = [(s.last - s.first).reshape(len(s.last), -1).max(1) for s in every]
        # A variable whose support depends on this one has no value until this one is drawn.
        if not terms or any(supports.values()) or (width := np.max(widths, axis=0)).sum() > 1:
            return None

        def cells(last: np.ndarray) -> np.ndarray | None:
            flat = np.ravel_multi_index(tuple(last), shape or (1,))
            is_aligned = flat.shape == shape and (flat.ravel() == np.arange(flat.size)).all()
            return None if is_aligned else np.asarray(flat, np.int32)

        assert support.lower is not None and support.count
        return cls(
            inner.transformed,
            (*inner.deterministic, name),
            inner.variables,
            inner,
            name,
            shape,
            support.lower,
            support.count,
            int(width.argmax()) if width.any() else None,
            *({key: cells(span.last) for key, span in each.items()} for each in (terms, scores)),
        )

    @property
    def runs(self) -> int:
        return self.count if self.time_axis is None else self.count**2

    def terms(self, params: Values) -> Values:
        return self._summed(self._each_run(self.inner.terms, params))

    def scores(self, params: Values) -> tuple[Values, Values]:
        terms, scores = self._each_run(self.inner.scores, params)
        weights = self._table(terms)
        if self.time_axis is not None:
            weights = markov.marginals(weights, self.time_axis)

        def given_the_others(name: str, score: Array) -> Array:
            """The ratio of the densities with the observation and without it."""
            if name not in self.observed_cells:
                return score[0]
            cells = self.observed_cells[name]
            own = weights if cells is None else weights.reshape(self.runs, -1)[:, cells]
            own = own - own.max(0)
            return jax.nn.logsumexp(own, 0) - jax.nn.logsumexp(own - score, 0)

        return self._summed(terms), {k: given_the_others(k, score) for k, score in scores.items()}

    def log_likelihood(self, values: Values) -> Values:
        """Sums the variable out too, since a row is too easy to predict given its own label."""
        free = self.inner.unconstrained(values) if self.transformed else {}
        params = {
            unconstrained_name(name) if name in free else name: (values | free)[name]
            for name, _ in self.variables.latent
            if name not in self.deterministic
        }
        return self.scores(params)[1]

    def values(self, params: Values) -> Values:
        table = self._table(self._each_run(self.inner.terms, params))
        uniforms = self._noise(params).uniforms(math.prod(self.shape), table.dtype)
        if self.time_axis is None:
            drawn = markov.choice(table, uniforms.reshape(self.shape))
        else:
            drawn = markov.path(table, uniforms.reshape(self.shape), self.time_axis)
        return self.inner.values(params | {self.name: self.lower + drawn})

    def data(self, params: Values) -> Values:
        return self.inner.data(self._completed(params))

    def named_data(self, params: Values) -> Data:
        return self.inner.named_data(self._completed(params))

    def inputs(self) -> Values:
        return self.inner.inputs()

    def unconstrained(self, values: Values) -> Values:
        return self.inner.unconstrained(values)

    def simulate(self, *arguments: Any, **keywords: Any) -> Values:
        return self.inner.simulate(*arguments, **keywords)

    def _completed(self, params: Values) -> Values:
        return params | {self.name: np.full(self.shape, self.lower)}

    def _each_run(self, function: Callable[[Values], PyTree], params: Values) -> PyTree:
        runs: Array = jnp.arange(self.runs).reshape(-1, *[1] * len(self.shape))
        if self.time_axis is not None:
            is_odd = np.indices(self.shape, sparse=True)[self.time_axis] % 2 == 1
            runs = jnp.where(is_odd, runs % self.count, runs // self.count)
        values = jnp.broadcast_to(self.lower + runs, (self.runs, *self.shape))
        return jax.vmap(lambda value: function(params | {self.name: value}))(values)

    def _table(self, terms: Values) -> Array:
        """The sum of the terms of each cell, with axes (run, ...)."""

        def collected(term: Array, cells: np.ndarray | None) -> Array:
            if cells is None:
                return term
            term, size = term.reshape(self.runs, -1), math.prod(self.shape)
            if size > 1:
                term = jnp.zeros((self.runs, size), term.dtype).at[:, cells.ravel()].add(term)
            return (term if size > 1 else term.sum(1)).reshape(self.runs, *self.shape)

        parts = (collected(terms[name], cells) for name, cells in self.cells.items())
        return functools.reduce(jnp.add, parts)

    def _summed(self, terms: Values) -> Values:
        table = self._table(terms)
        if self.time_axis is None:
            total: Array = jax.nn.logsumexp(table, 0)
        else:
            total = markov.log_total(table, self.time_axis)
        others = {name: term[0] for name, term in terms.items() if name not in self.cells}
        # Under a flat prior the variable's own term is among the others, and must not be replaced.
        return others | {f"{self.name} (summed)" if self.name in others else self.name: total}

    def _noise(self, params: Values) -> Noise:
        """A hash of the parameters' bits, so that a draw is a function of the chain's position."""
        reals = [jnp.ravel(params[key]) for key in sorted(params) if is_continuous(params[key])]
        words = jax.lax.bitcast_convert_type(jnp.concatenate(reals), np.uint32).ravel()
        salt = np.array([zlib.crc32(self.name.encode()), 0], np.uint32)
        hashes = threefry(salt, words, jnp.arange(words.size, dtype=np.uint32))
        return Noise(jnp.stack(hashes).sum(1, dtype=np.uint32))


def _has_gradient(joint: Joint, start: Values) -> bool:
    """Whether the gradient is finite. A sum evaluates impossible values, which may give NaN."""
    reals = {name: value for name, value in start.items() if is_continuous(value)}
    evaluate = jax.value_and_grad(lambda reals: joint(start | reals))
    return all(
        np.isfinite(leaf).all() for leaf in jax.tree.leaves(compiled(evaluate, reals)(reals))
    )
