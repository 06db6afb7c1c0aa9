"""One member of a batch: its input, its draws, and its fit."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from mcmcjax.api.deadline import Deadline
from mcmcjax.api.draws import Draws
from mcmcjax.api.executor import Executor
from mcmcjax.api.fit import Cost, Fit, axes_of
from mcmcjax.api.model import Model
from mcmcjax.api.problems import Problem
from mcmcjax.api.record import Record
from mcmcjax.api.sample import extendable_fit
from mcmcjax.api.sampler import Sampler
from mcmcjax.api.settings import Length, Settings
from mcmcjax.api.starts import Starts
from mcmcjax.api.tuning import Tuning
from mcmcjax.core.kernel import Fault
from mcmcjax.core.layout import Layout
from mcmcjax.core.preconditioner import Diagonal
from mcmcjax.core.target import Target
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Evidence
from mcmcjax.engine.run import Run

_TUNED = "step_size", "trajectory_length", "jitter", "frequency", "fine_share", "covariance"


class Course(NamedTuple):
    """Of a warm-up, as `Tuning.of` takes it."""

    windows: tuple[tuple[Any, ...], ...]
    events: tuple[str, ...]


class Member(NamedTuple):
    """The arguments of one run, checked."""

    target: Target
    model: Model
    starts: Starts
    settings: Settings
    has_open_indices: bool  # which must be checked wherever the chains go

    def empty_record(self, chains: Chains, blank: Rows) -> Record:
        host: Any = _Host(self.model, self.settings, blank)
        return Record.empty(
            host, Run(chains, evidence=Evidence.start(chains, blank, False)), self.settings.keep
        )

    def fit(self, record: Record, problems: tuple[Problem, ...], course: Course, cost: Cost) -> Fit:
        kept, later = record.kept, _LaterSampler(self, record, problems, course, cost)
        kept.release()
        return self._fit(
            record.layout,
            draws=kept.values if isinstance(kept, Draws) else None,
            stats=kept.stats if isinstance(kept, Draws) else {},
            problems=list(problems),
            rejections={f.name.lower(): int(record.tally.faults[f]) for f in Fault if f},
            tuning=Tuning.of(*course),
            cost=cost,
            headline=f"{record.chains} chains × {record.length} draws of HarmonicHMC",
            _table=None if isinstance(kept, Draws) else kept.table(None),
            _sampler=later,
            _extend=later.extend,
            _length=record.length,
        )

    def failed(self, problem: Problem) -> Fit:
        """A fit with no draws."""
        model, chains = self.model, self.starts.count
        with self.settings.scope(model.dtype):
            values = model.target.constrain(model.source.position)
            values = jax.eval_shape(lambda p: model.recorded(p) if model.recorded else p, values)
        draws = jax.tree.map(lambda v: np.empty((chains, 0, *v.shape), v.dtype), values)
        return self._fit(Layout.of(values), draws=draws, problems=[problem])

    def _fit(self, layout: Layout, **fields: Any) -> Fit:
        source = self.model.source
        blank = Fit(
            draws=None,
            stats={},
            problems=[],
            rejections={},
            superchains=None,
            tempering=None,
            seed=self.settings.seed,
            tuning=Tuning.of((), ()),
            cost=Cost(0, 0, 0.0, 0.0, 0.0),
            headline="no draws",
            axes=axes_of(source),
            _layout=layout,
            _table=None,
            target=source.target,
            _has_variables=source.observe is None,
        )
        return dataclasses.replace(blank, **fields)


class _Host(Executor):
    """The little of a backend that a record needs."""

    def __init__(self, model: Model, settings: Settings, blank: Rows) -> None:
        super().__init__(settings.devices, uses_numpy=True)
        self.model, self.recorded, self._blank = model, model.recorded, blank

    def blank_rows(self, _: Chains) -> Rows:
        return self._blank


class _LaterSampler:
    """Stands for the sampler that a fit goes on with, which takes longer to make than the draws."""

    def __init__(self, member: Member, *results: Any) -> None:
        self._member, self._results = member, results
        self.model, self.settings = member.model, member.settings

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._made, name)

    def extend(self, wanted: Length, deadline: Deadline) -> Fit:
        extend = extendable_fit(self._made, None)._extend
        assert extend is not None
        return extend(wanted, deadline)

    @functools.cached_property
    def _made(self) -> Sampler:
        model, starts, settings = self.model, self._member.starts, self.settings
        record, problems, course, cost = self._results
        ended = record.run.chains
        tuned = {name: getattr(ended.kernel, name) for name in _TUNED}
        if ended.dimension == 1:
            tuned["covariance"] = Diagonal(abs(tuned["covariance"].factor[0]))
        with settings.scope(model.dtype):
            sampler = Sampler(model, starts, settings)
            backend, status, run = sampler.backend, sampler.status, sampler.run
            chains = run.chains._replace(states=ended.states, clock=ended.clock)
            sampler.run = backend.adopt(run._replace(chains=chains))
            sampler.start_sampling()
            chains = sampler.run.chains._replace(
                kernel=sampler.run.chains.kernel.with_arrays(**tuned)
            )
            sampler.run = backend.adopt(sampler.run._replace(chains=chains))
        sampler.record = dataclasses.replace(record, backend=backend, run=sampler.run)
        backend.evaluations = cost.warmup_gradients + cost.sampling_gradients
        status.stage, status.clock, status.problems = "done", int(ended.clock), problems
        status.windows, status.events = course
        status.warmup_seconds, status.sampling_seconds = cost.warmup_seconds, cost.sampling_seconds
        return sampler
