"""Values that a user's function proposed: checked, then put to the accept test."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, Scalar, is_continuous, rebuild
from mcmcjax.core.data import is_number_list
from mcmcjax.core.kernel import Fault, Info, State, accept
from mcmcjax.core.target import Density

_KINDS = {"b": "boolean", "i": "integer", "u": "integer", "f": "real"}


def conformed(source: str, target: Density, proposed: PyTree, current: PyTree) -> PyTree:
    """The proposed parameters in the form of the current ones, or an error that says why not."""
    structure: Any = jax.tree.structure(current)
    proposed = jax.tree.map(jnp.asarray, proposed, is_leaf=is_number_list)
    if structure != jax.tree.structure(proposed):
        names = ", ".join(name for name, _, _ in target.parameters(current))
        raise TypeError(
            f"{source} must return a value for {names} in the form {structure}, "
            f"not {jax.tree.structure(proposed)}."
        )
    leaves = []
    for (name, _, old), new in zip(
        target.parameters(current), jax.tree.leaves(proposed), strict=True
    ):
        if new.shape != old.shape:
            raise ValueError(f"{source} changed the shape of {name}, {old.shape}, to {new.shape}.")
        kinds = _KINDS.get(old.dtype.kind), _KINDS.get(new.dtype.kind)
        is_lossy = kinds[1] == "real" and new.dtype.itemsize < 4
        if is_lossy or (kinds[0] != kinds[1] and kinds != ("integer", "boolean")):
            raise TypeError(
                f"{source} changed the dtype of {name}, {old.dtype}, to {new.dtype}. A parameter "
                "is real unless it is boolean or declared mj.constraints.integer."
            )
        leaves.append(new.astype(old.dtype))
    return structure.unflatten(leaves)


def state_at(target: Density, params: PyTree, current: PyTree) -> State:
    """The state at some parameters. Its density is zero if they break a constraint.

    A constraint's auxiliary variable stays as it is in the `current` position.
    """
    position, inside = [], jnp.array(True)
    pairs = zip(target.parameters(params), jax.tree.leaves(current), strict=True)
    for (_, constraint, x), old in pairs:
        u = constraint.moved(old, x).astype(x.dtype)
        if constraint.event_axes:  # a point off a simplex has an image too
            error = jnp.abs(constraint.constrain(u)[0] - x).max()
            inside &= error <= jnp.finfo(np.float32).eps ** 0.75 * jnp.abs(x).max()
        inside &= jnp.isfinite(u).all()
        position.append(u)
    unconstrained = rebuild(params, position)
    return State(unconstrained, jnp.where(inside, target(unconstrained), -jnp.inf))


def decide(
    key: Array, log_ratio: Scalar, proposal: State, state: State, made_by_user: Any
) -> tuple[State, Info]:
    """`accept`, reporting a NaN in what the user's functions returned as their fault."""
    proposal = proposal._replace(log_density=proposal.log_density.astype(state.log_density.dtype))
    spoiled = jnp.array(False)
    for leaf in filter(is_continuous, jax.tree.leaves(made_by_user)):
        spoiled |= jnp.isnan(leaf).any()
    state, info = accept(key, jnp.where(spoiled, -jnp.inf, log_ratio), proposal, state)
    return state, info._replace(fault=jnp.where(spoiled, np.int8(Fault.NAN_PROPOSAL), info.fault))


def check_function(name: str, value: Any, form: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function {form}, got {value!r}.")
