"""The distribution that `smc` starts from, and draws from it."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.adaptation.ladder import REFERENCE_WIDTH, fitted_reference
from mcmcjax.adaptation.window import Window
from mcmcjax.api.fit import Cost, Fit
from mcmcjax.api.model import Model
from mcmcjax.api.particles import ROWS, Particles, particle_kernel
from mcmcjax.api.problems import SamplingError, SamplingWarning
from mcmcjax.api.sample import sample
from mcmcjax.api.settings import CPU_CHAINS
from mcmcjax.core.arrays import PyTree, cast_floats, is_continuous, rebuild, take
from mcmcjax.core.constraint import Integer, Real
from mcmcjax.core.kernel import State
from mcmcjax.core.layout import Layout, named_leaves
from mcmcjax.core.target import Target
from mcmcjax.core.tempered import BroadNormal, MappedNormal, reference_density
from mcmcjax.core.transform import Transform
from mcmcjax.engine.landmarks import Landmarks
from mcmcjax.kernels.reparameterized import Reparameterized
from mcmcjax.tracing.advice import explaining
from mcmcjax.tracing.program import Program

_PILOT_DRAWS, _PILOT_EVALUATIONS = 64, 2_000_000
_LEAST_OVERLAP, _NARROWINGS = 0.05, (1, 2, 4, 8, 16, 32)
_MAPPED_WIDTH = 2.0  # in standard deviations. A learned map means little far from its draws
# These say that the pilot's chains were in trouble, and the others that the density is.
_NO_OBSTACLE = "divergences", "multimodal", "not_converged", "stuck"


@dataclasses.dataclass(frozen=True)
class Reference:
    """A density to start from, with what a short pilot run saw of the target."""

    density: BroadNormal | Program
    chains: Fit | None  # on the user's reference
    visited: Landmarks  # by the pilot, with axes (draw, chain, ...)
    transform: Transform | None  # the nonlinear map that the pilot learned
    costs: list[Cost]

    @classmethod
    def of(
        cls, model: Model, init: PyTree, given: Any, islands: int, rng: np.random.Generator
    ) -> Self:
        density: Any = None if given is None else _traced(model, given)
        for name, constraint, _ in model.target.parameters(model.source.position):
            if given is None and isinstance(constraint, Integer) and constraint.count is None:
                raise ValueError(f"{name} is an unbounded integer, so give a prior as reference=.")
        pilot = _pilot(model, init, seeks_modes=given is None, seed=int(rng.integers(2**63)))
        visited = _visited(model, pilot, rng)
        transform = pilot.kernel.transform if isinstance(pilot.kernel, Reparameterized) else None
        if given is None:
            normal = (
                _mapped_normal(transform, visited) if transform else _broad_normal(model, visited)
            )
            return cls(normal, None, visited, transform, [pilot.cost])
        chains = _chains_on(model, density, islands, int(rng.integers(2**63)))
        return cls(density, chains, visited, transform, [pilot.cost, chains.cost])

    def place(self, run: Particles, rng: np.random.Generator) -> None:
        """Give the particles their first rows."""
        shape = run.size, ROWS
        if isinstance(self.density, Program):
            overlap = run.start(self.density, _draws_of_chains(self.chains, shape))
        else:
            # Where the density is zero beyond some wall, too broad a normal never meets it.
            for narrowing in _NARROWINGS:
                normal = self.density.replace(scale=self.density.scale / narrowing)
                overlap = run.start(normal, _draws_of_normal(run.model, normal, shape, rng))
                if overlap >= _LEAST_OVERLAP:
                    break
        if not overlap:
            raise ValueError(
                f"The log density is finite at none of {run.size * ROWS:,} draws from the "
                "reference. Declare bounds in `constraints`, or give a reference nearer the target."
            )


def _pilot(model: Model, init: PyTree, seeks_modes: bool, seed: int) -> Fit:
    """A short run on the target, which finds its scale and any fault of its density."""
    kernel = model.source.kernel
    if kernel is None and model.has_gradient and not seeks_modes:
        # It compiles no jumps, and takes no long trajectories, where chains sit in several modes.
        kernel = particle_kernel(model)
    try:
        with warnings.catch_warnings(action="ignore", category=SamplingWarning):
            fit = sample(
                model.target,
                init,
                kernel=kernel,
                chains=CPU_CHAINS,
                draws=_PILOT_DRAWS,
                max_evaluations=_PILOT_EVALUATIONS,
                seed=seed,
                dtype=model.dtype,
                devices=1,
                progress=False,
            )
    except SamplingError as error:
        if (fit := error.fit).stats["acceptance_rate"].shape[1] < 2:
            raise
    if faults := [str(problem) for problem in fit.problems if problem.kind not in _NO_OBSTACLE]:
        raise SamplingError("\n".join(faults), fit)
    return fit


def _visited(model: Model, fit: Fit, rng: np.random.Generator) -> Landmarks:
    target, origin, draws = model.target, model.source.position, named_leaves(fit.draws)
    each = (c.unconstrain(draws[name].swapaxes(0, 1)) for name, c, _ in target.parameters(origin))
    x = Layout.of(origin).ravel(target.redrawn(rebuild(origin, each), rng)).astype(float)
    return Landmarks(x, fit.stats["lp"].T if "lp" in fit.stats else np.zeros(x.shape[:2]))


def _broad_normal(model: Model, visited: Landmarks) -> BroadNormal:
    """The normal that `Tempering` would fit to those draws, and wide enough to cover `init`."""
    x, ones = visited.x, np.ones(visited.x.shape[:2])
    window = Window(State(x, ones), None, np.ones(len(x), bool), ones, np.zeros((), bool), 1.0)
    start = 1.0 * Layout.of(model.source.position).ravel(model.source.position)
    normal, _ = fitted_reference(BroadNormal(start, np.full(start.shape, REFERENCE_WIDTH)), window)
    return normal.replace(scale=np.maximum(normal.scale, abs(start - normal.mean)))


def _mapped_normal(transform: Transform, visited: Landmarks) -> MappedNormal:
    z = transform.inverse(visited.x.reshape(-1, visited.x.shape[-1]))
    return MappedNormal(z.mean(0), _MAPPED_WIDTH * z.std(0), transform)


def _draws_of_normal(
    model: Model, normal: BroadNormal, shape: tuple[int, ...], rng: np.random.Generator
) -> PyTree:
    """Exact draws, in which a discrete parameter is uniform."""
    origin = model.source.position
    z = rng.standard_normal((*shape, len(normal.mean)))
    x = normal.mean + normal.scale * z
    if isinstance(normal, MappedNormal):
        x = normal.transform.forward(x.reshape(-1, x.shape[-1])).reshape(x.shape)
    reals = jax.tree.leaves(Layout.of(origin).unravel(x))

    def drawn(real: np.ndarray, constraint: Any, u: np.ndarray) -> np.ndarray:
        if is_continuous(u):
            return real.astype(model.dtype)
        lower, upper = (0, 1) if u.dtype == bool else (constraint.lower, constraint.upper)
        return rng.integers(lower, upper + 1, real.shape).astype(u.dtype)

    pairs = zip(reals, model.target.parameters(origin), strict=True)
    return rebuild(origin, (drawn(real, *parameter[1:]) for real, parameter in pairs))


def _traced(model: Model, reference: Callable[[PyTree], Any]) -> Program:
    """The user's reference as it is now, as a function of the parameters."""
    params = model.target.constrain(cast_floats(model.source.position, model.dtype))
    with explaining("reference"):
        return Program.of(lambda target, params: target(params), Target(reference), params)


def _chains_on(model: Model, reference: Program, chains: int, seed: int) -> Fit:
    """Converged chains on the user's reference, whose draws are unconstrained positions."""
    origin, bare = model.source.position, model.traced.source
    kept = (c if isinstance(c, Integer) else Real() for _, c, _ in bare.parameters(origin))
    try:
        return sample(
            lambda u: reference_density(reference, bare, u),
            origin,
            constraints=rebuild(origin, kept),
            chains=chains,
            seed=seed,
            dtype=model.dtype,
            devices=1,
            progress=False,
        )
    except (SamplingError, ValueError) as error:
        error.add_note("This came of drawing from the reference, which must be a proper density.")
        raise


def _draws_of_chains(fit: Any, shape: tuple[int, int]) -> PyTree:
    """Draws with axes (particle, row, ...), where each island has those of one chain."""
    (particles, rows), (chains, length) = shape, fit.stats["acceptance_rate"].shape
    if (count := particles // chains * rows) > length:
        fit, length = fit.extend(draws=count - length), count
    chosen = take(fit.draws, np.s_[:, np.arange(count) * length // count])
    return jax.tree.map(lambda v: v.reshape(*shape, *v.shape[2:]), chosen)
