"""The host's loop of `smc`: weigh, resample, refit the kernel and move, until β is 1."""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from mcmcjax.adaptation.adapter import PerChain
from mcmcjax.adaptation.covariance import principal_directions
from mcmcjax.adaptation.step_size import StepSize
from mcmcjax.adaptation.trajectory import QUARTER_PERIOD
from mcmcjax.adaptation.window import Phase, Window
from mcmcjax.api.executor import Executor
from mcmcjax.api.model import Model
from mcmcjax.api.placement import Placement
from mcmcjax.api.progress import Step
from mcmcjax.core.arrays import (
    PyTree,
    cast_floats,
    count_chains,
    evenly_spaced,
    is_continuous,
    like,
    log_sum,
    take,
)
from mcmcjax.core.euclidean import EuclideanKernel, inner_states
from mcmcjax.core.kernel import Fault, Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import one_blas_thread
from mcmcjax.engine import annealing
from mcmcjax.engine.annealing import Annealing, Path, Row
from mcmcjax.engine.blocks import blank_rows
from mcmcjax.engine.chains import Chains, initial_states
from mcmcjax.engine.evidence import Tally
from mcmcjax.engine.run import with_adapter
from mcmcjax.kernels.automatic import kernel_for
from mcmcjax.kernels.harmonic import HarmonicHMC
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.tracing.threads import serving

ROWS = 4  # that each particle leaves at each β
# Over five rows, `_correlation_time` is 1 for fresh draws and 3 for a random walk.
_MIXED, _AMPLY_MIXED = 1.6, 1.15
_LONGEST_STRIDE = 32  # in units of the kernel's memory
_MOST_STAGES, _LEAST_GAP = 2000, 1e-10
_PARTICLES_FOR_A_FIT = 512
# Of the particles, that never moved at one β: enough to go on moving, to vary the step size, and
# to doubt the result.
_FEW_STUCK, _SOME_STUCK, _MANY_STUCK = 0.002, 0.005, 0.02
_FINEST_STEP = 0.05
TOLERATED_SHARE = 0.002  # of transitions that diverge, or meet a NaN gradient


class ParticleHMC(HarmonicHMC):
    """Its step stays within a trajectory's length, so that a share of that step is a fine one."""

    step_size_bounds: ClassVar[tuple[float, float]] = 0.0, 2.0


def particle_kernel(model: Model) -> Kernel:
    """The move of the particles, when the user names none."""
    hmc = ParticleHMC(trajectory_length=QUARTER_PERIOD, jitter=0.25, frequency=1.0, max_steps=32)
    return kernel_for(model.source.position, hmc if model.has_gradient else RandomWalk())


class Particles:
    """Islands of particles, which share their temperatures and their kernel but never mix.

    So each island estimates the evidence by itself, and their spread is an honest error, also
    where the moves cannot cross between modes. Rows have axes (particle, row, ...).
    """

    def __init__(
        self, model: Model, kernel: Kernel, size: int, islands: int, rng: np.random.Generator
    ) -> None:
        self.model, self.size, self.islands, self._rng = model, size, islands, rng
        devices, position = jax.devices()[:1], model.source.position
        positions = jax.tree.map(lambda u: np.broadcast_to(u, (size, *np.shape(u))), position)
        placement = Placement.of(model, kernel, positions, devices)
        self.executor = Executor(devices, uses_numpy=False)
        self._target = jax.device_put(model.traced.replace(at_once=placement.at_once))
        kernel = cast_floats(kernel.with_static_loops(False), model.dtype)
        self.chains = self._first = Chains(self._new_seed(), kernel, None, placement.sharding)
        self.evaluations, self._is_real = 0, all(map(is_continuous, jax.tree.leaves(position)))
        self.beta, self.log_evidences = 0.0, np.zeros(islands)
        self.stages: list[tuple[float, Tally]] = []
        self.origins = np.repeat(np.arange(islands), size // islands)  # each particle's island
        self.has_mixed, self._stride, self._varies_steps = True, 1, False
        self.divergent_share = 0.0  # at the last β, of the finest steps in use

    def start(self, reference: Any, draws: PyTree) -> float:
        """Take draws from the reference as the rows. Gives the share that the target allows."""
        reference, beta = cast_floats((reference, 0.0), self.model.dtype)
        self._path: Any = Path(self._target, jax.device_put(reference), beta)
        self.chains, rows = self._first, []
        for row in range(ROWS):
            self.chains = self.chains._replace(states=self._states(take(draws, np.s_[:, row])))
            if not row:
                self.chains = with_adapter(jax.device_get(self.chains))
            rows.append(self._move(0)[0])
        self.rows = _stacked(rows)
        return float(np.isfinite(self.rows.log_ratio).mean())

    def steps(self) -> Iterator[Step]:
        """Go on to β = 1, pausing after each stage. An improper target stops short of it."""
        while 1 - self.beta > _LEAST_GAP and len(self.stages) < _MOST_STAGES:
            with one_blas_thread():
                self._resample()
            self.stages.append((self.beta, tally := self._mix()))
            done = sum(each.steps for _, each in self.stages)
            yield Step(Phase.SAMPLE, tally, done, None, f"β {self.beta:.2g}")

    def annealing(self) -> Annealing:
        ladder, tallies = zip(*self.stages, strict=True)
        steps, accepted = np.array([(tally.steps, tally.acceptance) for tally in tallies]).T
        evidence = annealing.pooled(self.log_evidences)
        return Annealing(np.array(ladder), steps.astype(int), accepted / steps, *evidence)

    def _resample(self) -> None:
        """Raise β, and put the chains on rows picked by their weights."""
        log_ratio = self.rows.log_ratio.astype(float)
        log_ratio = np.where(np.isfinite(log_ratio), log_ratio, -np.inf)
        step = annealing.next_step(log_ratio, 1 - self.beta)
        self.beta = 1.0 if step == 1 - self.beta else self.beta + step
        self._path = self._path.with_arrays(beta=np.asarray(self.beta, self.model.dtype))
        order = self._by_mode()
        log_weights = step * log_ratio[order].reshape(self.islands, -1)
        gains = log_sum(log_weights, 1) - np.log(log_weights.shape[1])
        before, self.log_evidences = self.log_evidences, self.log_evidences + gains
        if self.beta == 1:
            # Equal weights over all islands take picks from each in proportion to its evidence.
            picks = annealing.systematic(
                (before[:, None] + log_weights).reshape(1, -1), self.size, self._rng
            )
            self.origins = picks // log_weights.shape[1]
        else:
            # An island that has died out counts for nothing, and only keeps another company.
            alive = np.where(np.isfinite(gains), np.arange(self.islands), gains.argmax())
            count = self.size // self.islands
            picks = annealing.systematic(log_weights[alive], count, self._rng)
            picks += np.repeat(alive - np.arange(self.islands), count) * log_weights.shape[1]
        parents, row = order[picks // ROWS], picks % ROWS
        self._start = take(self.rows, (parents, row))
        self.chains = self.chains._replace(states=self._states(self._start.position))
        others = np.where(np.arange(ROWS) == row[:, None], -np.inf, log_ratio[parents])
        self._refit(self._states(take(self.rows.position, (parents, others.argmax(1)))))

    def _by_mode(self) -> np.ndarray:
        """Each island's particles in order, along the direction in which they sit furthest apart.

        Systematic resampling then gives each mode its due count, to within one.
        """
        x = _flat(self.rows.position)
        within = np.sqrt(x[:_PARTICLES_FOR_A_FIT].var(1).mean(0))
        some = evenly_spaced(x[:, 0], _PARTICLES_FOR_A_FIT)
        scale = np.where(within > 0, 1 / within, 0.0)
        direction = scale * principal_directions((some - some.mean(0)) * scale, 1)[:, 0]
        along = (x[:, 0] @ direction).reshape(self.islands, -1)
        return (along.argsort(1) + along.shape[1] * np.arange(self.islands)[:, None]).ravel()

    def _refit(self, partners: Any) -> None:
        """Fit the kernel to how each state differs from another of its chain and mode."""
        chains, partners = jax.device_get((self.chains, partners))
        pairs = evenly_spaced((chains.states, partners), 2 * _PARTICLES_FOR_A_FIT)
        states = cast_floats(jax.tree.map(lambda *pair: np.stack(pair), *pairs), float)
        shape = 2, count_chains(pairs)
        infos = jax.tree.map(lambda v: np.zeros((*shape, *v.shape[2:]), v.dtype), self._blank_infos)
        window = Window.of(inner_states(states), infos, np.ones(2, bool), np.ones((), bool), 0.5)
        adapter, kernel = chains.adapter.refit(chains.kernel, window._replace(states=states))
        kernel = jax.tree.map(_with_whitened_step, chains.kernel, kernel, is_leaf=_is_euclidean)
        tuning = adapter.begin(kernel, int(Phase.TUNE))
        adapter, kernel = like(tuning, (chains.adapter, chains.kernel))
        self.chains = self.chains._replace(kernel=kernel, adapter=adapter)
        self._set_factors(np.zeros(self.size))

    def _mix(self) -> Tally:
        """Move the particles, for twice as long again until they have forgotten where they were."""
        rows, total = [self._start], Tally()
        longest = _LONGEST_STRIDE * self.chains.kernel.memory(self.chains.dimension)
        while True:
            were_varied, shares = self._varies_steps, list[float]()
            while len(rows) <= ROWS:
                for steps in [1] * self._stride if were_varied else [self._stride]:
                    row, tally, share = self._move_with_factors(steps)
                    total, shares = total.plus(tally), [*shares, share]
                rows.append(row)
            self.divergent_share = float(np.mean(shares))
            self.rows = _stacked(rows)
            time = _correlation_time(self.rows)
            x = _flat(self.rows.position)
            stuck = (x == x[:, :1]).all((1, 2)).mean() if self._is_real else 0.0
            diverges = self.beta == 1 and self.divergent_share > TOLERATED_SHARE
            self._varies_steps |= stuck > _SOME_STUCK or diverges
            self.has_mixed = time <= _MIXED and stuck < _MANY_STUCK
            if diverges and not were_varied:
                rows = rows[-1:]
                continue
            # The few particles of a narrow mode decide its weight, so they too must have moved.
            if (self.has_mixed and stuck < _FEW_STUCK) or 2 * self._stride > longest:
                break
            rows, self._stride = rows[::2], 2 * self._stride
        if time < _AMPLY_MIXED:
            self._stride = max(self._stride // 2, 1)
        self.rows = take(self.rows, np.s_[:, 1:])
        self._set_factors(np.zeros(self.size))
        return total

    def _move_with_factors(self, steps: int) -> tuple[Row, Tally, float]:
        """Also gives the share of divergences, among the finest steps if the steps vary."""
        if self._varies_steps:
            # Half of the particles, at random, take the steps that a narrower mode needs.
            self._set_factors(exponents := np.maximum(self._rng.uniform(-1, 1, self.size), 0.0))
        row, self.stats, tally = self._move(steps)
        if self._varies_steps and "diverging" in self.stats:
            return row, tally, self.stats["diverging"][exponents > 0.5].mean()
        return row, tally, tally.faults[Fault.ENERGY_ERROR] / (steps * self.size)

    def _set_factors(self, exponents: np.ndarray) -> None:
        """Scale each particle's step by a power of `_FINEST_STEP`. Only whole steps are tuned."""
        own = cast_floats((_FINEST_STEP**exponents, 1.0 * (exponents == 0)), self.model.dtype)
        factors, trusted = map(PerChain, own)

        def varied(node: Any) -> Any:
            return node.with_arrays(factors=factors, trusted=trusted) if _is_tuner(node) else node

        adapter = jax.tree.map(varied, self.chains.adapter, is_leaf=_is_tuner)
        self.chains = self.chains._replace(adapter=adapter)

    def _move(self, steps: int) -> tuple[Row, dict[str, np.ndarray], Tally]:
        self.chains, *results = self._run(annealing.move, self.chains, self._path, np.int32(steps))
        row, stats, tally = jax.device_get(results)
        self.evaluations += self.size * (1 + int(tally.evaluations))
        return row, stats, tally

    def _states(self, positions: PyTree) -> Any:
        self.evaluations += self.size
        # A kernel whose `init` takes a key must not get the same one at every β.
        chains = self.chains._replace(seed=self._new_seed(), states=None)
        chains = chains._replace(adapter=self._first.adapter)
        return self._run(initial_states, chains, self._path, positions)

    def _run(self, jitted: Any, *arguments: Any) -> Any:
        self.executor.compiled(jitted, *arguments)
        return serving(self.model.functions, lambda: jitted(*arguments), probes=self.beta == 0)

    def _new_seed(self) -> np.ndarray:
        return self._rng.integers(2**32, size=2, dtype=np.uint32)

    @functools.cached_property
    def _blank_infos(self) -> Any:
        return blank_rows(self.chains, self._path).infos


def _stacked(rows: list[Row]) -> Row:
    return jax.tree.map(lambda *leaves: np.stack(leaves, 1), *rows)


def _flat(rows: PyTree) -> np.ndarray:
    return np.asarray(Layout.of(rows, batch_axes=2).ravel(rows), float)


def _correlation_time(rows: Row) -> float:
    """In rows, of the slowest real coordinate within the chains, if each were an AR(1) process."""
    some = evenly_spaced(rows, 2 * _PARTICLES_FOR_A_FIT)
    # Ranks keep a few wild particles from deciding for all.
    ranks = some.log_ratio.ravel().argsort().argsort().reshape(some.log_ratio.shape)
    x = _flat([ranks, *filter(is_continuous, jax.tree.leaves(some.position))])
    times = 4 * x.var(1, ddof=1).mean(0) / (np.diff(x, axis=1) ** 2).mean((0, 1)) - 1
    return float(np.nan_to_num(times, nan=np.inf).max())


def _is_tuner(node: Any) -> bool:
    return isinstance(node, StepSize)


def _is_euclidean(node: Any) -> bool:
    return isinstance(node, EuclideanKernel)


def _with_whitened_step(old: Any, new: Any) -> Any:
    """A refit keeps a step's length in x, but here the target has shrunk with the covariance."""
    if not _is_euclidean(old) or new.covariance is old.covariance:
        return new
    # Without gradients, pairs of rows show only a part of the spread.
    largest = (2 if new.uses_gradient else 8) * new.optimum(*new.covariance.shape)[0]
    return new.with_arrays(step_size=np.minimum(old.step_size, largest))
