"""The No-U-Turn sampler."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for, euclidean_adapter
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.adaptation.step_size import TrajectoryStepSize
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import Array, select
from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.kernel import Fault, is_divergent
from mcmcjax.core.lockstep import any_chain
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.dynamics import Particle, energy_error, leapfrog, trajectory_fault


class NUTSInfo(NamedTuple):
    """What a tree reports."""

    acceptance_rate: Array
    fault: Array
    n_steps: Array
    energy: Array
    tree_depth: Array
    reached_max_treedepth: Array
    displacement: Array  # from the draw to the last point, where any fault was

    @property
    def diverging(self) -> Array:
        return is_divergent(self)


class _Piece(NamedTuple):
    """A stretch of trajectory, with one of its points drawn in proportion to exp(−H)."""

    draw: Point
    draw_error: Array
    log_weight: Array
    momentum_sum: Array


class _Walk(NamedTuple):
    """How a chain's trajectory has fared so far."""

    growing: Array
    n_steps: Array
    acceptance_sum: Array
    fault: Array
    last_x: Array


class NUTS(EuclideanKernel):
    """Double a trajectory, forwards or backwards at random, until it turns back on itself.

    Hoffman and Gelman (2014), with the multinomial draw of Betancourt (2017). A trajectory has
    fewer than 2^`max_tree_depth` steps. Chains wait for the one with the deepest tree.
    """

    max_tree_depth: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("max_tree_depth", whole_number("max_tree_depth", self.max_tree_depth, minimum=1))
        if self.max_tree_depth > 20:
            raise ValueError(f"max_tree_depth can be at most 20, got {self.max_tree_depth}.")

    def optimum(self, dimension: int) -> tuple[float, float]:
        return min(1.4 * dimension**-0.25, 1.2), 0.8

    def memory(self, dimension: int) -> float:
        return 1.0

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, NUTSInfo]:
        own = Noise.of(noise.key())
        start = Particle.at(state, own.normals(like=state.x)[0], self.covariance)
        zero = jnp.zeros_like(state.log_density)

        def double(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            depth, walk, tree, back, front = loop
            coin, uniform = own._replace(transition=np.uint32(2) << depth).uniforms(2, zero.dtype)
            forwards = coin < 0.5
            step_size = jnp.where(forwards, self.step_size, -self.step_size)
            far, near = select(forwards, (back, front), (front, back))
            walk, branch, first, edge = self._grow(own, target, start, near, step_size, depth, walk)
            turned = _joint_turns(
                (far.momentum, tree.momentum_sum, near.momentum),
                (first, branch.momentum_sum, edge.momentum),
            )

            # Favouring the new half carries the draw further (Betancourt's biased progression).
            takes_branch = walk.growing & (jnp.log(uniform) < branch.log_weight - tree.log_weight)
            tree = _joined(tree, branch, takes_branch)
            back, front = select(forwards, (back, edge), (edge, front))
            return depth + 1, walk._replace(growing=walk.growing & ~turned), tree, back, front

        walk = _Walk(jnp.array(True), jnp.int32(0), zero, jnp.int8(Fault.NONE), state.x)
        _, walk, tree, *_ = jax.lax.while_loop(
            lambda loop: (loop[0] < self.max_tree_depth) & any_chain(loop[1].growing),
            double,
            (np.uint32(0), walk, _Piece(state, zero, zero, start.momentum), start, start),
        )
        return tree.draw, NUTSInfo(
            acceptance_rate=walk.acceptance_sum / walk.n_steps,
            fault=walk.fault,
            n_steps=walk.n_steps,
            energy=start.energy + tree.draw_error,
            tree_depth=32 - jax.lax.clz(walk.n_steps),
            reached_max_treedepth=walk.growing,
            displacement=walk.last_x - tree.draw.x,
        )

    def _grow(
        self,
        noise: Noise,
        target: LogDensity,
        start: Particle,
        edge: Particle,
        step_size: Array,
        depth: Array,
        walk: _Walk,
    ) -> tuple[_Walk, _Piece, Array, Particle]:
        """Add 2^depth steps beyond an edge. A fault, or a turn within them, ends the walk.

        Returns the walk, the branch, its first momentum and its last particle.
        """

        def add_leaf(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            index, walk, branch, before, marks = loop
            particle = leapfrog(target, self.covariance, walk.growing * step_size, before)
            error, fault = energy_error(start, particle), trajectory_fault(start, particle)
            sound = fault == int(Fault.NONE)
            leaf = _Piece(particle.point, error, -error, particle.momentum)

            # Odd addresses, one for each leaf of the whole tree; doublings use the even ones.
            address = 2 * ((np.uint32(1) << depth) + index) + 1
            uniform = noise._replace(transition=address).uniforms(1, error.dtype)[0]
            share = jax.nn.sigmoid(leaf.log_weight - branch.log_weight)
            mark = jnp.stack([particle.momentum, branch.momentum_sum, before.momentum])
            marks, turned = _check_subtrees(marks, index, mark)
            longer = _Walk(
                sound & ~turned,
                walk.n_steps + 1,
                walk.acceptance_sum + jnp.where(sound, jnp.exp(-jnp.maximum(error, 0.0)), 0.0),
                fault,
                particle.point.x,
            )
            branch = _joined(branch, leaf, uniform < share)
            return index + 1, select(walk.growing, longer, walk), branch, particle, marks

        zero = jnp.zeros_like(edge.point.log_density)
        empty = _Piece(edge.point, zero, zero - jnp.inf, jnp.zeros_like(edge.momentum))
        marks = jnp.zeros((self.max_tree_depth, 3, *edge.momentum.shape), edge.momentum.dtype)
        _, walk, branch, edge, marks = jax.lax.while_loop(
            lambda loop: (loop[0] < np.uint32(1) << depth) & any_chain(loop[1].growing),
            add_leaf,
            (np.uint32(0), walk, empty, edge, marks),
        )
        return walk, branch, marks[0, 0], edge


def _joined(old: _Piece, new: _Piece, takes_new: Array) -> _Piece:
    draw, error = select(takes_new, (new.draw, new.draw_error), (old.draw, old.draw_error))
    log_weight = jnp.logaddexp(old.log_weight, new.log_weight)
    return _Piece(draw, error, log_weight, old.momentum_sum + new.momentum_sum)


def _turns(momentum_sum: Array, first: Array, last: Array) -> Array:
    span = momentum_sum - (first + last) / 2
    return ((span * first).sum() <= 0) | ((span * last).sum() <= 0)


def _joint_turns(left: tuple[Array, ...], right: tuple[Array, ...]) -> Array:
    """Whether two halves, each as (first momentum, sum, last momentum), turn when they are joined.

    Each is also tried with one more point, as in Stan. Otherwise a whole period of a normal passes
    for no turn, and all chains wait for the one that missed it.
    """
    (first, left_sum, before_joint), (after_joint, right_sum, last) = left, right
    return (
        _turns(left_sum + right_sum, first, last)
        | _turns(left_sum + after_joint, first, after_joint)
        | _turns(before_joint + right_sum, before_joint, last)
    )


def _check_subtrees(marks: Array, index: Array, mark: Array) -> tuple[Array, Array]:
    """Whether any subtree that ends at leaf `index` turns.

    The first leaves of the open subtrees form a stack, as high as the number of set bits in the
    index. A leaf's mark is its momentum, the sum of those before it, and the one just before it.
    """
    height = jax.lax.population_count(index)
    closing = jax.lax.population_count(index & ~(index + 1))
    marks = jax.lax.dynamic_update_index_in_dim(marks, mark, height, 0)
    last, total = mark[0], mark[0] + mark[1]

    def check(level: Array, turned: Array) -> Array:
        (first, outside, _), (after_joint, up_to_joint, before_joint) = (
            marks[level],
            marks[level + 1],
        )
        left = first, up_to_joint - outside, before_joint
        return turned | _joint_turns(left, (after_joint, total - up_to_joint, last))

    return marks, jax.lax.fori_loop(height - closing, height, check, jnp.array(False))


@adapter_for.register
def _nuts_adapter(kernel: NUTS, states: Point) -> tuple[Combined, Any]:
    return euclidean_adapter(kernel, states, TrajectoryStepSize)
