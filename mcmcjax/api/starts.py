"""Where the chains start: the user's `starts`, or points dispersed around `init`."""

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.api.backend import Backend
from mcmcjax.api.describe import NAN_GRADIENT_REMEDY, describe_point, non_finite_gradient
from mcmcjax.api.model import Model
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import PyTree, cast_floats, is_continuous, rebuild, select, take
from mcmcjax.core.constraint import Constraint
from mcmcjax.core.data import as_array, is_number_list
from mcmcjax.core.kernel import Fault, Kernel, fault_of
from mcmcjax.core.layout import Layout, covers, named_leaves, path_name
from mcmcjax.core.machine import gigabytes, host_memory
from mcmcjax.core.module import with_static_functions
from mcmcjax.core.precision import FLOAT32
from mcmcjax.core.target import Target
from mcmcjax.diagnostics.superchains import Superchains, independent
from mcmcjax.engine.chains import Chains
from mcmcjax.kernels.enumerate import Enumerate
from mcmcjax.kernels.gibbs import Gibbs
from mcmcjax.tracing.casts import log_densities
from mcmcjax.tracing.target import least_chains

RADIUS = 2.0
REDRAWS = 100
MANY_CHAINS = 128
_ONE_AT_INIT_IN = 8
_BYTES_PER_COORDINATE = 200  # in the states and the windows of the warm-up

_LEAST_SPACINGS = 256
_ISOLATED = (
    "The log density is finite at init, but at no point next to it. Declare whole numbers with "
    "mj.constraints.integer, and other restrictions in `constraints` too."
)


class UnusableStart(ValueError):
    """No start was found with a finite density and gradient, in the precision that was tried."""


@dataclasses.dataclass(frozen=True)
class Starts:
    """Unconstrained points, one for each chain, as they are before any dispersal."""

    positions: PyTree
    disperse: bool
    superchains: Superchains | None  # for many chains, those that start together

    @classmethod
    def of(cls, target: Target, init: PyTree, starts: PyTree, chains: Any) -> Self:
        init = target.init if init is None and starts is None else init
        if (init is None) == (starts is None):
            raise ValueError(
                "Give either init (one point) or starts (one point for each chain). A model from "
                "mj.from_numpyro or mj.from_pymc needs neither."
            )
        chains = None if chains is None else whole_number("chains", chains, minimum=1)
        if init is not None:
            centre = target.unconstrain(_clean("init", init))
            return cls(jax.tree.map(lambda u: np.asarray(u)[None], centre), True, None).repeated(
                chains or 1
            )

        starts = _clean("starts", starts)
        count = _count_starts(starts, chains)
        positions = _unconstrain_each(target, starts, count)
        _, labels = np.unique(Layout.of(positions, 1).ravel(positions), axis=0, return_inverse=True)
        sizes = np.bincount(labels)
        grouped = count >= MANY_CHAINS and len(sizes) >= 4 and sizes.min() >= 4
        return cls(positions, False, Superchains.of(labels, count) if grouped else None)

    def repeated(self, count: int) -> Self:
        """`init` for so many chains."""
        _refuse_if_too_many(count, Layout.of(self.positions, 1).size)
        positions = jax.tree.map(
            lambda u: np.broadcast_to(u[0], (count, *u.shape[1:])), self.positions
        )
        groups = (
            Superchains.of(int(np.clip(count // 64, 16, 64)), count)
            if count >= MANY_CHAINS
            else None
        )
        return type(self)(positions, True, groups)

    def for_kernel(self, kernel: Kernel) -> Self:
        """Coupled chains are one superchain. An ensemble never leaves the span of its starts."""
        if not kernel.couples_chains:
            return self
        x = 1.0 * Layout.of(self.positions, 1).ravel(self.positions)
        if not self.disperse and self.count >= least_chains(kernel, x[0]) > 1:
            spread = np.abs(x - x[0]).max(0)
            if np.linalg.matrix_rank((x - x[0]) / np.where(spread > 0, spread, 1)) < x.shape[1]:
                raise ValueError(
                    f"The starts lie in a subspace, which {type(kernel).__name__} could never "
                    "leave. Add some noise to every coordinate, or give `init` instead."
                )
        return dataclasses.replace(self, superchains=Superchains.coupled(self.count))

    @property
    def count(self) -> int:
        return len(jax.tree.leaves(self.positions)[0])

    @property
    def _labels(self) -> Any:
        """The same for chains that share a start."""
        groups = independent(self.superchains)
        return np.arange(self.count) if groups is None else groups.labels

    def states(self, backend: Backend, chains: Chains, rng: np.random.Generator) -> Any:
        """The chains' first states, all with a finite density and gradient."""
        model = backend.model

        def evaluate(positions: PyTree) -> tuple[Any, np.ndarray]:
            states = backend.states_at(chains, positions)
            return states, np.broadcast_to(backend.get(fault_of, states), self.count)

        def explain(states: Any, chain: Any, where: str) -> str:
            return _explain(model, backend.get(take, states, chain), where)

        centres = cast_floats(self.positions, model.dtype)
        if not self.disperse:
            states, faults = evaluate(centres)
            for chain in np.flatnonzero(faults)[:1]:
                raise UnusableStart(explain(states, chain, f"the start of chain {chain}"))
            return states

        around = functools.partial(self._around, model.target, _enumerated(chains.kernel), rng)
        positions, radius, given = around(centres, RADIUS), RADIUS, centres
        at_init, faults_at_init = evaluate(centres)
        anchored = not faults_at_init.any()
        for attempt in range(REDRAWS):
            states, faults = evaluate(positions)
            for chain in np.flatnonzero(faults == Fault.INFINITE_DENSITY)[:1]:
                raise UnusableStart(explain(states, chain, "a start near init"))
            if not faults.any():
                if faults_at_init.any() or not backend.get(_is_far_better, at_init, states):
                    return states
                # A good init may be on a peak that is too narrow for a dispersed chain to find.
                return evaluate(select(self._labels % _ONE_AT_INIT_IN == 0, given, positions))[0]
            if not anchored and not faults.all():
                centres, anchored = take(positions, np.full(self.count, faults.argmin())), True
            # Close in on a point that is known to be good.
            radius *= 0.5 if anchored and attempt >= 4 else 1.0
            positions = select(faults > 0, around(centres, radius), positions)
        if anchored:
            nearby = explain(states, faults.argmax(), "points next to init")
            raise UnusableStart(f"{_ISOLATED} {nearby}")
        raise UnusableStart(explain(at_init, 0, "init, and unusable at all points tried near it"))

    def _around(
        self,
        target: Target,
        enumerated: list[str],
        rng: np.random.Generator,
        centres: PyTree,
        radius: float,
    ) -> PyTree:
        labels = self._labels

        def scatter(name: str, constraint: Constraint, u: np.ndarray) -> np.ndarray:
            offsets = rng.uniform(-radius, radius, (labels.max() + 1, *u.shape[1:]))[labels]
            if is_continuous(u):
                # A coordinate must move, however large it is or however close the others must stay.
                least = _LEAST_SPACINGS * np.spacing(np.abs(u)).astype(float)
                return (u + offsets * np.maximum(least / radius, 1)).astype(u.dtype)
            # A proposal of the user's may keep to a subset, such as permutations or spins of ±1.
            if not any(covers(key, name) for key in enumerated):
                return u
            if u.dtype == bool:
                return u ^ (np.abs(offsets) > 1)
            return np.asarray(constraint.constrain(u + offsets.round().astype(u.dtype))[0])

        scattered = (scatter(*parameter) for parameter in target.parameters(centres))
        return rebuild(centres, scattered)


def _is_far_better(at_init: Any, dispersed: Any) -> Any:
    """Whether init's log density is higher than a normal's peak would be, over the other starts."""
    if not hasattr(dispersed, "log_density"):
        return False
    size = Layout.of(dispersed.position, batch_axes=1).size
    return at_init.log_density[0] > dispersed.log_density.max() + size / 2 + 2


def _enumerated(kernel: Kernel) -> list[str]:
    """The names of the blocks whose kernel tries all their values."""
    if not isinstance(kernel, Gibbs):
        return [""] * isinstance(kernel, Enumerate)
    blocks = (block for block in kernel.blocks if isinstance(block.kernel, Enumerate))
    return [name for block in blocks for name in block.each_name]


def _refuse_if_too_many(chains: int, dimension: int) -> None:
    if (size := chains * dimension * _BYTES_PER_COORDINATE) > host_memory():
        raise ValueError(
            f"{chains:,} chains of {dimension:,} coordinates need {gigabytes(size)} to run, and "
            f"this machine has {gigabytes(host_memory())}. Use fewer chains."
        )


def _clean(argument: str, tree: PyTree) -> PyTree:
    def clean_leaf(path: jax.tree_util.KeyPath, value: Any) -> np.ndarray:
        name, array = path_name(path) or "x", np.asarray(as_array(value))
        if array.dtype.kind not in "biu" and not is_continuous(array):
            raise TypeError(
                f"In {argument}, {name} must hold real numbers, got {value!r}. Parameters go in "
                "dicts, tuples, lists, named tuples, or classes registered as pytrees."
            )
        for index in np.argwhere(~np.isfinite(np.atleast_1d(array)))[:1]:
            where = f"the start of chain {index[0]}" if argument == "starts" else argument
            raise ValueError(f"In {where}, {name} is not finite.")
        return array if array.dtype == bool else array.astype(float)

    tree = jax.tree.map_with_path(clean_leaf, with_static_functions(tree), is_leaf=is_number_list)
    if not sum(leaf.size for leaf in named_leaves(tree).values()):
        raise ValueError(f"{argument} holds no parameter to sample.")
    return tree


def _count_starts(starts: PyTree, chains: int | None) -> int:
    shapes = {name: leaf.shape for name, leaf in named_leaves(starts).items()}
    first, *others = {shape[:1] for shape in shapes.values()}
    if others or not first:
        raise ValueError(f"starts must share a leading axis of chains, got shapes {shapes}.")
    if chains not in (None, first[0]):
        raise ValueError(f"chains is {chains}, but starts holds {first[0]} points.")
    return first[0]


def _unconstrain_each(target: Target, starts: PyTree, count: int) -> PyTree:
    def check(chain: int) -> None:
        try:
            target.unconstrain(take(starts, chain))
        except ValueError as error:
            raise ValueError(f"In the start of chain {chain}: {error}") from None

    check(0)
    try:
        return target.unconstrain(starts)
    except ValueError:
        for chain in range(count):
            check(chain)
        raise


def _explain(model: Model, state: Any, where: str) -> str:
    point = describe_point(model.target, state.position)
    if np.isfinite(state.log_density) and hasattr(state, "gradient"):
        cause, remedy = (
            f"The gradient for {non_finite_gradient(state)} is not finite",
            NAN_GRADIENT_REMEDY,
        )
    else:
        cause = f"The log density is {state.log_density:+}".replace("+nan", "NaN")
        remedy = (
            "Check that the data lie in the support of their distribution, start where the density "
            "is positive and finite, and declare each bounded parameter in `constraints`."
        )
        if model.dtype == FLOAT32 and model.exact:
            (exact,) = log_densities(model.exact, take(state.position, None))
            if np.isfinite(exact):
                remedy = 'It is finite in float64, so float32 is the cause. Use dtype="float64".'
    return f"{cause} at {where}: {point}.{model.culprits(state.position)} {remedy}"
