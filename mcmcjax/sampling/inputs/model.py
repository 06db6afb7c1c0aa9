"""A user's density, tried once without running it, to choose a precision and explain mistakes."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.extend.core
import numpy as np

from mcmcjax.core import precision
from mcmcjax.core.arrays import PyTree, cast_floats, count_values, is_continuous
from mcmcjax.core.layout import named_leaves
from mcmcjax.core.precision import full_matmul_precision
from mcmcjax.core.target import Target
from mcmcjax.sampling.inputs.captures import Captures
from mcmcjax.sampling.inputs.indexing import call, check_indices

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
_VECTORS_OF_A_KERNEL = 16

_ADVICE = {
    jax.errors.TracerBoolConversionError: (
        "branches on a parameter with Python's `if`, `while`, `and`, `or`, `min` or `max`. Write "
        "`jnp.where(condition, a, b)`, `&`, `|`, `jnp.minimum` or `jax.lax.cond` instead"
    ),
    jax.errors.TracerArrayConversionError: (
        "passes a parameter or data to NumPy or SciPy, or indexes a NumPy array with one. Write "
        "`jax.numpy` for `numpy`, `jax.scipy` for `scipy`, and `jnp.asarray(array)[index]`"
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses an array as a size or a list index. Pass sizes in `data` as Python ints"
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "indexes with a boolean mask. Write `jnp.where(mask, values, 0).sum()` instead"
    ),
    jax.errors.ConcretizationTypeError: (
        "needs a parameter or data as a Python number, as `float` and the `math` module do. Write "
        "`jax.numpy` functions instead, and pass sizes in `data` as Python ints"
    ),
}

_ADVICE_BY_MESSAGE = {
    r"<U\d|\bstr\d|has no attribute 'cat'": (
        "computes with a column of text. Pass integer codes in `data` instead, such as "
        '`column.astype("category").cat.codes`'
    ),
    "Indexer must have integer": (
        "indexes with a real number. Declare an integer parameter with mj.constraints.integer, "
        "and pass indices in `data` as integers"
    ),
    r"missing 1 required positional|takes \d positional arguments? but": (
        "may take the wrong arguments. The log density, a Conditional and log_likelihood are "
        "passed the data if, and only if, the call has `data=`; observe and reference never are"
    ),
}


def traceable_models(
    target: Target, position: PyTree, dtype: Any, captures: Captures
) -> Iterator[Model]:
    """The model in each precision to try, without those that its code was not written for."""
    errors = []
    candidates = _precisions(dtype)
    for candidate in candidates:
        try:
            model = Model.of(target, position, candidate, captures)
        except TypeError as error:  # such as a float32 carry in `lax.scan`, fed float64
            errors.append(error)
        else:
            yield model
    if len(errors) == len(candidates):
        raise errors[0]


def _precisions(dtype: Any) -> list[np.dtype]:
    if dtype is None:
        by_platform: dict[str, list[np.dtype]] = {"cpu": [FLOAT64, FLOAT32], "tpu": [FLOAT32]}
        return by_platform.get(precision.platform(), [FLOAT32, FLOAT64])
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) in (FLOAT32, FLOAT64):
            return [np.dtype(dtype)]
    raise ValueError(f'dtype must be "float32" or "float64", got {dtype!r}.')


@contextlib.contextmanager
def working_precision(dtype: np.dtype, captures: Captures | None = None) -> Iterator[None]:
    """Work in `dtype`. Wild proposals overflow by design, so NumPy stays quiet about it."""
    captures = captures or Captures()
    try:
        with jax.enable_x64(dtype == FLOAT64), full_matmul_precision(), np.errstate(all="ignore"):
            captures.forget_other_precision()
            yield
    finally:
        captures.forget_other_precision()


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn JAX's complaints about code that it cannot trace into advice."""
    try:
        yield
    except tuple(_ADVICE) as error:
        advice = next(text for kind, text in _ADVICE.items() if isinstance(error, kind))
        raise TypeError(f"{what} {advice}.") from error
    except (TypeError, IndexError, AttributeError) as error:
        for sign, advice in _ADVICE_BY_MESSAGE.items():
            if re.search(sign, str(error)):
                raise TypeError(f"{what} {advice}. ({error})") from error
        raise


@dataclasses.dataclass(frozen=True)
class Model:
    """A target that is known to trace to a scalar in a working precision."""

    target: Target
    dtype: np.dtype
    size: int  # how many numbers it reads: parameters, data and captured arrays
    footprint: int  # how many numbers it computes for one chain, as a bound on a gradient's memory
    uses_float32: bool

    @classmethod
    def of(cls, target: Target, position: PyTree, dtype: np.dtype, captures: Captures) -> Self:
        target = target.replace(copies_constants=True) if captures.wide_arrays else target
        # A copy, since the user may change the data in place while a fit can still be extended.
        target = jax.tree.map(lambda leaf: _copy(leaf, dtype), target)
        position = cast_floats(position, dtype)
        _check_integers_fit(target, dtype)
        with working_precision(dtype, captures), explaining("The log density"):
            traced = call.trace(target, position).jaxpr
            check_indices(target, position, traced.jaxpr)
        size = sum(math.prod(value.shape) for value in (*traced.in_avals, *traced.consts))
        parameters = traced.jaxpr.invars[-len(jax.tree.leaves(position)) :]
        footprint = _footprint(traced.jaxpr, set(parameters)) + _VECTORS_OF_A_KERNEL * count_values(
            position
        )
        uses_float32 = dtype == FLOAT32 or _computes_in_float32(traced.jaxpr)
        return cls(target, dtype, size, footprint, uses_float32)

    @property
    def work(self) -> int:
        """About how many numbers an evaluation reads and writes for one chain."""
        return self.size + self.footprint

    def spoiled_data(self) -> str:
        """A sentence that names the entries of the data with NaN or infinity, if there are any."""
        found = [
            f"{name} ({np.count_nonzero(~np.isfinite(leaf))} of {np.size(leaf)} values)"
            for name, leaf in named_leaves({"data": self.target.data}).items()
            if is_continuous(leaf) and not np.isfinite(leaf).all()
        ]
        return f" There is NaN or infinity in {', '.join(found)}." if found else ""


def _copy(leaf: Any, dtype: np.dtype) -> Any:
    if isinstance(leaf, jax.Array):  # which cannot change
        return leaf.astype(dtype) if is_continuous(leaf) else leaf
    return np.array(leaf, dtype if is_continuous(leaf) else None)


def _footprint(jaxpr: Any, dependent: set[Any] | None) -> int:
    """The total size of the values that depend on some variables, or with None of all values."""
    total = 0
    for equation in jaxpr.eqns:
        inputs = (v for v in equation.invars if isinstance(v, jax.extend.core.Var))
        if dependent is not None:
            if dependent.isdisjoint(inputs):
                continue
            dependent.update(equation.outvars)
        inner = sum(_footprint(j, None) for j in jax.extend.core.jaxprs_in_params(equation.params))
        own = sum(getattr(v.aval, "size", 0) for v in equation.outvars)
        total += max(own, inner * equation.params.get("length", 1))
    return total


def _computes_in_float32(jaxpr: Any) -> bool:
    narrows = any(
        equation.primitive.name == "convert_element_type"
        and equation.params["new_dtype"] == FLOAT32
        for equation in jaxpr.eqns
    )
    return narrows or any(map(_computes_in_float32, jax.extend.core.subjaxprs(jaxpr)))


def _check_integers_fit(target: Target, dtype: np.dtype) -> None:
    for name, leaf in named_leaves({"data": target.data}).items():
        if dtype == FLOAT32 and leaf.dtype == np.int64 and np.abs(leaf).max(initial=0) >= 2**31:
            raise ValueError(f"{name} holds integers too large for 32 bits. Rescale them.")
