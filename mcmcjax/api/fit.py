"""What `sample` returns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mcmcjax.api.deadline import Deadline
from mcmcjax.api.draws import Draws
from mcmcjax.api.problems import Problem
from mcmcjax.api.sampler import Sampler
from mcmcjax.api.settings import Length
from mcmcjax.api.summary import COLUMNS, Summary
from mcmcjax.api.tuning import Tuning
from mcmcjax.core import extras
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import PyTree, take
from mcmcjax.core.data import unpack
from mcmcjax.core.kernel import Fault
from mcmcjax.core.layout import Layout, named_leaves
from mcmcjax.core.machine import fetch
from mcmcjax.core.precision import FLOAT32, FLOAT64, working_precision
from mcmcjax.engine.swaps import Exchange
from mcmcjax.tracing.advice import explaining
from mcmcjax.tracing.program import Program

UNFINISHED = Problem(
    "unfinished",
    "The run has not reached its end, and its draws have not been judged.",
    "Repeat the call if it had a store, or go on with fit.extend.",
)


@dataclasses.dataclass(frozen=True)
class Cost:
    """Evaluations over all chains, padded work included, and wall-clock seconds.

    A kernel without gradients counts densities. Draws discarded for a retuning count as warm-up.
    """

    warmup_gradients: int
    sampling_gradients: int
    compile_seconds: float
    warmup_seconds: float
    sampling_seconds: float


class MeanAndVariance(NamedTuple):
    """Over all chains and draws, each shaped like one draw."""

    mean: PyTree
    variance: PyTree


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """The draws of a run, with their diagnostics and all that is needed to go on."""

    draws: PyTree
    """Shaped like `init`, or like the result of `observe`, with axes (chain, draw, ...)."""
    stats: dict[str, np.ndarray]
    """Arrays (chain, draw) under ArviZ's names. `lp` is the unconstrained log density."""
    problems: list[Problem]
    """Empty when the run is sound."""
    rejections: dict[str, int]
    """How many proposals of the sampling phase had each kind of fault."""
    superchains: np.ndarray | None
    """Each chain's superchain, if the run was judged by nested R-hat."""
    tempering: Exchange | None
    """The ladder, swap rates, round trips and evidence, if the kernel was `Tempering`."""
    seed: Any
    tuning: Tuning
    cost: Cost
    headline: str
    axes: dict[str, Any]
    """The `dims` and `coords` that an imported model gives its variables."""
    _layout: Layout
    _table: np.ndarray | None
    target: Any = None
    _sampler: Sampler | None = None
    _extend: Callable[[Length, Deadline], Fit] | None = None
    _length: int = 0

    @classmethod
    def of(cls, sampler: Sampler, extend: Callable[[Length, Deadline], Fit] | None = None) -> Fit:
        record, status, backend = sampler.record, sampler.status, sampler.backend
        kept, superchains = record.kept, sampler.run.superchains
        kernel_name = type(sampler.run.chains.kernel).__name__
        return cls(
            draws=kept.values if isinstance(kept, Draws) else None,
            stats=kept.stats if isinstance(kept, Draws) else {},
            problems=list(status.problems) if status.stage == "done" else [UNFINISHED],
            rejections={f.name.lower(): int(record.tally.faults[f]) for f in Fault if f},
            superchains=None if superchains is None else np.asarray(superchains.labels, int),
            tempering=record.exchange(),
            seed=sampler.settings.seed,
            tuning=Tuning.of(status.windows, status.events),
            cost=Cost(
                backend.evaluations - record.evaluations,
                record.evaluations,
                backend.compile_seconds,
                status.warmup_seconds,
                status.sampling_seconds,
            ),
            headline=f"{record.chains} chains × {record.length} draws of {kernel_name}",
            axes=sampler.model.target.axes(),
            _layout=record.layout,
            _table=None if isinstance(kept, Draws) or not kept.length else kept.table(superchains),
            target=sampler.model.target,
            _sampler=sampler,
            _extend=extend,
            _length=record.length,
        )

    @functools.cached_property
    def kernel(self) -> Any:
        """The tuned kernel."""
        if self._sampler is None:
            return None
        kernel = fetch(self._sampler.run.chains.kernel)
        return kernel if self._sampler.model.source.kernel else kernel.with_static_loops()

    @functools.cached_property
    def states(self) -> Any:
        """Where the chains stand. They are copied to the host on first use."""
        return self._sampler and fetch(self._sampler.run.chains.states)

    def __repr__(self) -> str:
        verdict = ", ".join(problem.kind for problem in self.problems) or "no problems"
        return f"<Fit: {self.headline}; {verdict}>"

    def __getstate__(self) -> dict[str, Any]:
        # A copy for another process keeps the results. Compiled functions cannot go along.
        return {
            **vars(self),
            "target": None,
            "kernel": None,
            "states": None,
            "_sampler": None,
            "_extend": None,
        }

    @property
    def log_evidence(self) -> float | None:
        """The log of the density's integral, from `Tempering` with a normalised reference."""
        return self.tempering.log_evidence if self.tempering else None

    @property
    def moments(self) -> MeanAndVariance:
        """The mean and variance of each quantity, which `keep="moments"` has in place of draws."""
        if self.draws is None:
            summary = self.summary()
            return MeanAndVariance(
                *map(self._layout.unravel, (summary["mean"], summary["sd"] ** 2))
            )
        # In one order in memory, a live fit and a loaded one give the same last digits.
        draws = jax.tree.map(np.ascontiguousarray, self.draws)
        return MeanAndVariance(
            jax.tree.map(lambda leaf: leaf.mean((0, 1), dtype=float), draws),
            jax.tree.map(lambda leaf: leaf.var((0, 1), dtype=float, ddof=1), draws),
        )

    def summary(self) -> Summary:
        """Mean, sd, quantiles, MCSE, bulk and tail ESS, and R-hat of each scalar quantity."""
        notes, table = [f"{self.headline}."], self._table
        if self.draws is None:
            notes.append("Only moments were kept: ess_bulk is that of x, and ess_tail that of x².")
        elif self._length and self._layout.size:
            table = Draws(self.draws, {}).table(self.superchains)
        if self.superchains is not None:
            notes.append(f"R-hat is nested, over {self.superchains.max() + 1} superchains.")
        if faults := [f"{count} {cause}" for cause, count in self.rejections.items() if count]:
            notes.append(f"Rejected by cause: {', '.join(faults)}.")
        notes += map(str, filter(None, [self.tempering, *self.tuning.events, *self.problems]))
        table = np.full((len(COLUMNS), self._layout.size), np.nan) if table is None else table
        return Summary(self._layout.labels(), dict(zip(COLUMNS, table, strict=True)), tuple(notes))

    def extend(
        self,
        *,
        draws: int | None = None,
        ess: float | None = None,
        max_evaluations: int | None = None,
        max_seconds: float | None = None,
    ) -> Fit:
        """A new fit with `draws` more draws a chain, or with as many as reach `ess` in all."""
        if self._extend is None:
            raise ValueError(
                "This fit is read-only. Repeat the call to sample for one that goes on."
            )
        if (draws is None) == (ess is None):
            raise ValueError("Give either draws or ess.")
        total = None if draws is None else self._length + whole_number("draws", draws, minimum=1)
        return self._extend(Length.checked(ess, total, max_evaluations), Deadline(max_seconds))

    def to_arviz(
        self,
        *,
        coords: Any = None,
        dims: Any = None,
        log_likelihood: Callable[..., PyTree] | PyTree = None,
        **groups: Any,
    ) -> Any:
        """An `xarray.DataTree` for ArviZ.

        `log_likelihood` is pointwise: arrays with axes (chain, draw, ...), or a function of one
        entry of `draws`, and of the data if the call had any.
        Other groups, such as `observed_data`, are dicts of arrays. Many short chains get the
        coordinate `superchain`, for `arviz_stats.rhat_nested`.
        """
        if self.draws is None:
            raise ValueError('ArviZ needs draws, and this run had keep="moments".')
        if callable(log_likelihood):
            log_likelihood = pointwise(log_likelihood, self.draws, self.target)
        if log_likelihood is not None:
            groups["log_likelihood"] = named_leaves(log_likelihood, root="y")
        groups = {"posterior": named_leaves(self.draws), "sample_stats": self.stats, **groups}
        groups = {name: _for_xarray(dict(group)) for name, group in groups.items()}
        given = _for_xarray(dims or {})
        for name in set(given).difference(*groups.values()):
            raise ValueError(f"dims names {name!r}, which is none of {list(groups['posterior'])}.")
        dims = _for_xarray(self.axes.get("dims", {})) | given
        tree = extras.require("arviz_base", extra="arviz").from_dict(
            groups,
            coords=_for_xarray(self.axes.get("coords", {})) | _for_xarray(coords or {}),
            dims={name: list(map(_without_slash, axes)) for name, axes in dims.items()},
            check_conventions=False,
        )
        if self.superchains is not None:
            tree["posterior"].coords["superchain"] = "chain", self.superchains
        return tree


def pointwise(function: Callable[..., PyTree], draws: PyTree, target: Any) -> PyTree:
    """A function of the parameters, and of the target's data if it has any, at every draw."""
    data = None if target is None else target.data

    def at(data: PyTree, params: PyTree) -> PyTree:
        return function(params, *(() if data is None else [unpack(data)]))

    leaves = jax.tree.leaves(draws)
    dtype = FLOAT32 if any(leaf.dtype == FLOAT32 for leaf in leaves) else FLOAT64
    with working_precision(dtype), explaining("log_likelihood"):
        program = jax.device_put(Program.of(at, data, take(draws, (0, 0))))
        chains = [jax.device_get(program.each(take(draws, c))) for c in range(len(leaves[0]))]
    return jax.tree.map(lambda *values: np.stack(values), *chains)


def _for_xarray(named: dict[Any, Any]) -> dict[Any, Any]:
    """The same with a dot for each slash in a name, which xarray would take for a path."""
    renamed = {_without_slash(name): value for name, value in named.items()}
    if len(renamed) < len(named):
        raise ValueError(f'Two of {list(named)} are the same with "." for "/". Rename one.')
    return renamed


def _without_slash(name: Any) -> Any:
    return name.replace("/", ".") if isinstance(name, str) else name
