"""What `sample` returns."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from mcmcjax.api.angles import angle_names, unwrapped
from mcmcjax.api.arviz_tree import data_tree
from mcmcjax.api.deadline import Deadline
from mcmcjax.api.draws import Draws
from mcmcjax.api.generative import GenerativeTarget
from mcmcjax.api.model import Source
from mcmcjax.api.predictive import posterior_predictive
from mcmcjax.api.problems import Problem
from mcmcjax.api.sampler import Sampler
from mcmcjax.api.settings import Length
from mcmcjax.api.summary import COLUMNS, Summary, chosen_rows
from mcmcjax.api.tuning import Tuning
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.kernel import Fault
from mcmcjax.core.layout import Layout, named_leaves
from mcmcjax.core.machine import fetch
from mcmcjax.engine.annealing import Annealing
from mcmcjax.engine.swaps import Exchange
lazy from mcmcjax.api.saving import save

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
    tempering: Exchange | Annealing | None
    """The ladder, swap rates, round trips and evidence of `Tempering`, or the course of `smc`."""
    seed: Any
    tuning: Tuning
    cost: Cost
    headline: str
    axes: dict[str, Any]
    """The `dims` and `coords` of an imported model's variables, and which draws are `angles`."""
    _layout: Layout
    _table: np.ndarray | None
    target: Any = None
    _sampler: Sampler | None = None
    _extend: Callable[[Length, Deadline], Fit] | None = None
    _length: int = 0
    _has_variables: bool = True  # as against the results of `observe`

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
            axes=axes_of(sampler.model.source),
            _layout=record.layout,
            _table=None if isinstance(kept, Draws) or not kept.length else kept.table(superchains),
            target=sampler.model.target,
            _sampler=sampler,
            _extend=extend,
            _length=record.length,
            _has_variables=sampler.model.source.observe is None,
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
        """The log of the density's integral, from `smc`, or `Tempering` with a reference."""
        return self.tempering.log_evidence if self.tempering else None

    @property
    def log_evidence_error(self) -> float | None:
        """The standard error of `log_evidence`."""
        return self.tempering.log_evidence_error if self.tempering else None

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

    def summary(self, names: Iterable[str] | str | None = None) -> Summary:
        """Mean, sd, quantiles, MCSE, bulk and tail ESS, and R-hat of each scalar quantity.

        `names` are variables such as "beta", rows such as "beta[0]", or branches of a nested dict.
        """
        labels, variables = self._layout.labels(), self._variables()
        rows = np.arange(len(labels)) if names is None else chosen_rows(labels, variables, names)
        shown = [labels[row] for row in rows]
        notes, table = [f"{self.headline}."], np.full((len(COLUMNS), len(rows)), np.nan)
        if self.draws is None:
            notes.append("Only moments were kept: ess_bulk is that of x, and ess_tail that of x².")
        if self._table is not None:
            table = self._table[:, rows]
        elif self._length and len(rows):
            draws = self._unwrapped() if names is None else self._columns(shown)
            table = Draws(draws, {}).table(self.superchains)
        if self.superchains is not None and self.superchains.any():
            notes.append(f"R-hat is nested, over {self.superchains.max() + 1} superchains.")
        elif self.superchains is not None:
            notes.append("The ESS allows for the coupling of the chains.")
        if faults := [f"{count} {cause}" for cause, count in self.rejections.items() if count]:
            notes.append(f"Rejected by cause: {', '.join(faults)}.")
        notes += map(str, filter(None, [self.tempering, *self.tuning.events, *self.problems]))
        return Summary(
            shown,
            dict(zip(COLUMNS, table, strict=True)),
            tuple(notes),
            [variables[row] for row in rows],
            is_chosen=names is not None,
        )

    def _unwrapped(self) -> PyTree:
        return unwrapped(self.draws, self.axes.get("angles", ()))

    def _columns(self, labels: list[str]) -> np.ndarray:
        """Some rows of the summary, with axes (chain, draw, row). Only they are copied."""
        leaves = jax.tree.leaves(self._unwrapped())
        places = ((leaf, index) for leaf in leaves for index in np.ndindex(leaf.shape[2:]))
        found = dict(zip(self._layout.labels(), places, strict=True))
        return np.stack(
            [leaf[:, :, *index] for leaf, index in map(found.__getitem__, labels)], axis=-1
        )

    def _variables(self) -> list[str]:
        """The variable that each scalar quantity belongs to."""
        layout = self._layout
        sizes = named_leaves(layout.structure.unflatten(map(math.prod, layout.shapes)))
        return [name for name, size in sizes.items() for _ in range(size)]

    def predict(
        self,
        f: Callable[..., PyTree] | None = None,
        *,
        data: PyTree = None,
        target: Any = None,
        seed: Any = None,
    ) -> PyTree:
        """Arrays (chain, draw, ...) from the posterior predictive distribution.

        Args:
            f: `(key, params) -> pytree`, or `(key, params, data) -> pytree`, for one entry of
                `draws`. None draws an imported model's observed variables, by name.
            data: new inputs for `f`. None for those that were fitted.
            target: the imported model with new inputs. `f` then gets all its variables at those.
            seed: an int or a JAX key. None for fresh entropy.
        """
        if self.draws is None or not self._length:
            raise ValueError(f"Predictions need draws, and {self._why_no_draws()}.")
        if not self._has_variables and (f is None or isinstance(target, GenerativeTarget)):
            raise ValueError(
                "This fit holds the results of observe=, and not the model's variables. Pass a "
                "function f(key, observed), or sample without observe."
            )
        return posterior_predictive(self.draws, self.target, self.axes, f, data, target, seed)

    def _why_no_draws(self) -> str:
        return 'this run had keep="moments"' if self.draws is None else "this fit has none yet"

    def save(self, path: Any) -> None:
        """Write the fit to a new directory, for `mj.load`. Nothing is overwritten."""
        save(self, path)

    def extend(
        self,
        *,
        draws: int | None = None,
        ess: float | None = None,
        max_evaluations: int | None = None,
        max_seconds: float | None = None,
    ) -> Fit:
        """A new fit with `draws` more draws a chain, or with as many as reach `ess` in all."""
        if self._extend is None and self.problems and not self._length:
            raise ValueError(f"This fit has no chains to go on with. {self.problems[0]}")
        if self._extend is None:
            raise ValueError(
                "This fit is read-only. For one that goes on, use mj.load(path, target=...), or "
                "repeat the call to sample."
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
        """An `xarray.DataTree` for ArviZ. An imported model adds its likelihood and its data.

        `log_likelihood` is pointwise: arrays with axes (chain, draw, ...), or a function of one
        entry of `draws`, and of the data if the call had any. False leaves it out.
        Other groups are dicts of arrays, such as `posterior_predictive=fit.predict()` and
        `prior=mj.prior_predictive(target)`. Many short chains get the coordinate `superchain`,
        for `arviz_stats.rhat_nested`.
        """
        if self.draws is None:
            raise ValueError(f"ArviZ needs draws, and {self._why_no_draws()}.")
        if log_likelihood is None and not (self._has_variables and self._length):
            log_likelihood = False
        groups = {"sample_stats": self.stats, **groups}
        tree = data_tree(self.draws, log_likelihood, groups, self.target, self.axes, coords, dims)
        if self.superchains is not None and self.superchains.any():
            tree["posterior"].coords["superchain"] = "chain", self.superchains
        return tree


def axes_of(source: Source) -> dict[str, Any]:
    """What a fit needs to know of its target to label and to summarise its draws."""
    target = source.target
    more = {
        "angles": None if source.observe else angle_names(target, source.position),
        "time_types": target.time_types() if isinstance(target, GenerativeTarget) else None,
    }
    return target.axes() | {key: value for key, value in more.items() if value}
