"""What is kept of each block, and the sampling phase so far as the checks read it."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.api.backend import Backend
from mcmcjax.api.draws import Draws
from mcmcjax.core.arrays import PyTree, count_chains, count_values, is_continuous, is_traced, take
from mcmcjax.core.kernel import statistics
from mcmcjax.core.layout import Layout
from mcmcjax.diagnostics.moments import Moments
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.evidence import Evidence, Immobility, Tally
from mcmcjax.engine.run import Run
from mcmcjax.engine.swaps import Exchange, SwapTotals
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.program import Program
from mcmcjax.tracing.target import TracedTarget

_VALUES_PER_CALL, _MOST_ROWS_PER_CALL = 1 << 16, 4096  # of `observe`, from the host


@dataclasses.dataclass(frozen=True)
class Record:
    """The draws or their moments, with the totals and the evidence of the same transitions."""

    kept: Draws | Moments
    layout: Layout  # of what is kept
    is_real: np.ndarray
    backend: Backend
    run: Run
    tally: Tally = Tally()  # noqa: RUF009

    @classmethod
    def empty(cls, backend: Backend, run: Run, keep: str) -> Self:
        blank, recorded = backend.blank_rows(run.chains), backend.model.recorded
        origin = jax.tree.map(
            lambda u: np.zeros((1, 1, *u.shape[2:]), u.dtype), blank.states.position
        )
        values = backend.model.target.constrain(origin)
        if recorded:
            forms = recorded.code.jaxpr.out_avals
            values = recorded.code.result.unflatten(
                np.zeros((1, 1, *v.shape), v.dtype) for v in forms
            )
        layout, leaves = Layout.of(values, batch_axes=2), jax.tree.leaves(values)
        is_real = np.repeat(list(map(is_continuous, leaves)), [v.size for v in leaves])
        chains = run.chains.size
        if keep == "moments":
            return cls(
                Moments(layout.size, chains, backend.call_in_float64), layout, is_real, backend, run
            )
        first = jax.tree.map(
            lambda v: np.empty((chains, 0, *v.shape[2:]), v.dtype), (values, statistics(*blank))
        )
        return cls(Draws(*first), layout, is_real, backend, run)

    @property
    def length(self) -> int:
        return self.kept.length

    @property
    def chains(self) -> int:
        return self.run.chains.size

    @property
    def evaluations(self) -> int:
        return self.tally.evaluations * self.chains

    def add(self, run: Run, rows: Rows, tally: Tally, thin: int) -> Self:
        """The record after one more block. The draws or moments grow in place."""
        backend, first = self.backend, -(self.tally.steps + 1) % thin
        if count := len(range(first, tally.steps, thin)):
            index: Any = slice(first, None, thin)
            if not backend.uses_numpy:
                index = (
                    None
                    if thin == 1
                    else first + np.arange(0, len(rows.infos.acceptance_rate), thin)
                )
            target = backend.model.traced if backend.uses_numpy else backend.target
            values, stats = backend.call(_kept, rows, index, target, backend.recorded, often=True)
            if isinstance(self.kept, Draws):
                self.kept.add(*take(backend.fetch((values, stats)), slice(count)))
            else:
                self.kept.add(values, count)
        return dataclasses.replace(self, run=run, tally=self.tally.plus(tally))

    def immobility(self) -> Immobility:
        return self.backend.get(Evidence.immobility, self.run.evidence)

    def exchange(self) -> Exchange | None:
        """How the replicas travelled, if the kernel is `Tempering`."""
        if not (self.run.evidence and (swaps := self.run.evidence.swaps)):
            return None
        with np.errstate(all="ignore"):
            rates, trips, evidence, error = self.backend.get(SwapTotals.summary, swaps)
        ladder = np.asarray(
            self.run.chains.kernel.completed(self.backend.model.source.position).ladder
        )
        return Exchange(ladder, rates, int(trips), float(evidence), float(error))


def _kept(
    rows: Rows, index: Any, target: TracedTarget, recorded: Program | None
) -> tuple[PyTree, PyTree]:
    """The quantities and the statistics in some rows."""
    rows = rows if index is None else take(rows, index)
    values = target.constrain(rows.states.position)
    if recorded is not None:
        values = (_observe if is_traced(values) else _observe_in_pages)(recorded, values)
    return values, statistics(*rows)


@per_model
def _observe(recorded: Program, params: PyTree) -> PyTree:
    return jax.lax.map(jax.vmap(recorded), params)


def _observe_in_pages(recorded: Program, params: PyTree) -> PyTree:
    """`_observe` for pages of one length, so that blocks of every length share one program."""
    rows, chains = count_chains(params), count_chains(take(params, 0))
    values = count_values(take(params, 0)) + chains * recorded.size
    size = int(np.clip(_VALUES_PER_CALL // max(values, 1), 1, _MOST_ROWS_PER_CALL))
    pages = [
        _observe(recorded, take(params, (first + np.arange(size)) % rows))
        for first in range(0, rows, size)
    ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:rows], *pages)
