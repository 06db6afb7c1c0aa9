"""An interpreter of jaxprs that notes the lowest and highest index of each indexing operation."""

import dataclasses
import functools
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params
from jax.lax import GatherScatterMode

from mcmcjax.core.arrays import PyTree
from mcmcjax.tracing.jaxprs import (
    CALLS,
    bind,
    call_stack,
    equations,
    forms,
    jax_calls,
    scan_counts,
    variables,
)
from mcmcjax.tracing.program import Program

# Indexing in these parts of JAX is not checked: `repeat`, for one, goes out of range on purpose.
_JAX_ALGORITHMS = re.compile(
    r"jax.(experimental|_src.(scipy|random|nn|image|third_party|numpy.(?!indexing|array_methods)))"
)
_KEEPS_VALUES = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose")
_PICKS_VALUES = ("slice", "dynamic_slice", "gather")
_NO_EXTREMES = np.array([2**30, -(2**30)])  # the lowest and the highest of no indices


@dataclasses.dataclass(frozen=True)
class Site:
    """One axis of one indexing operation, on which a slice of `width` starts at the index."""

    length: int
    width: int = 1
    codes: int | None = None  # which constant gives the index, before negative ones wrap around
    varies: bool = False  # whether the index depends on the position


@dataclasses.dataclass(frozen=True)
class _Value:
    """An array, and what is known of its origin."""

    array: Any
    constant: int | None = None  # which constant it holds entries of, unchanged
    varies: bool = False


def is_indexing(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name in ("gather", "dynamic_slice", "dynamic_update_slice") or name[:7] == "scatter"


def _is_user_code(stack: list[CodeType]) -> bool:
    return not any(_JAX_ALGORITHMS.search(code.co_filename) for code in jax_calls(stack))


def _is_deliberate(equation: JaxprEqn, stack: list[CodeType]) -> bool:
    """Whether the caller chose what happens out of range. A jaxpr does not mark defaults."""
    mode, calls = equation.params.get("mode"), jax_calls(stack)
    if mode == GatherScatterMode.CLIP:
        return not any(code.co_name.startswith("dynamic_") for code in calls)
    if mode != GatherScatterMode.FILL_OR_DROP:
        return False
    caller = stack[len(calls)].co_consts if len(stack) > len(calls) else ()
    words = {word for item in caller for word in (item if type(item) is tuple else [item])}
    return not words.isdisjoint(("drop", "fill", "fill_value"))


def _wrapped_length(equation: JaxprEqn, producers: dict[Any, JaxprEqn]) -> int | None:
    """If this is JAX's `where(index < 0, index + length, index)`, the length."""
    if equation.primitive.name != "select_n" or len(equation.invars) != 3:
        return None
    _, index, shifted = equation.invars
    producer = None if isinstance(shifted, Literal) else producers.get(shifted)
    if producer is None or producer.primitive.name != "add" or forms([index])[0].dtype.kind != "i":
        return None
    length = producer.invars[1]
    return int(length.val) if producer.invars[0] is index and isinstance(length, Literal) else None


class Interpreter:
    """Evaluates a program, with the lowest and highest index that each site meets.

    With `chosen`, that site reads `stand_in` beyond the ends, and writes at the nearest end.
    """

    def __init__(self, chosen: Any = None, stand_in: Any = None) -> None:
        self.sites: list[Site] = []
        self._chosen, self._stand_in = chosen, stand_in

    def run(self, program: Program, position: PyTree) -> tuple[Any, list[Any]]:
        count = len(program.constants)
        values = [
            _Value(array, i) if i < count else _Value(array, varies=True)
            for i, array in enumerate(program.flat(position))
        ]
        (density,), extremes = self._jaxpr(program.code.jaxpr, values, [])
        return density.array, extremes

    def _jaxpr(
        self, jaxpr: Jaxpr, arguments: list[_Value], outer: list[CodeType]
    ) -> tuple[list[_Value], list[Any]]:
        values = dict(zip(jaxpr.constvars, map(_Value, jaxpr.consts), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))
        producers = {v: equation for equation in jaxpr.eqns for v in equation.outvars}
        extremes: list[Any] = []

        def read(atom: Any) -> _Value:
            return _Value(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            inputs = list(map(read, equation.invars))
            outputs, seen = self._equation(equation, inputs, outer, producers, jaxpr)
            values.update(zip(equation.outvars, outputs, strict=True))
            extremes += seen
        return list(map(read, jaxpr.outvars)), extremes

    def _equation(
        self,
        equation: JaxprEqn,
        inputs: list[_Value],
        outer: list[CodeType],
        producers: dict[Any, JaxprEqn],
        jaxpr: Jaxpr,
    ) -> tuple[list[_Value], list[Any]]:
        name, arrays = equation.primitive.name, [value.array for value in inputs]
        inner = list(jaxprs_in_params(equation.params))
        has_indexing = any(is_indexing(e) for each in inner for e in equations(each))
        length = _wrapped_length(equation, producers)
        stack = (
            call_stack(equation) + outer if has_indexing or length or is_indexing(equation) else []
        )
        if has_indexing and name in CALLS:
            return self._jaxpr(inner[0], inputs, stack)

        outputs, seen = None, []
        if has_indexing and name in ("scan", "while", "cond"):
            outputs, seen = getattr(self, f"_{name}")(equation, inputs, stack)
        elif is_indexing(equation) and _is_user_code(stack) and not _is_deliberate(equation, stack):
            outputs, seen = self._index(equation, inputs)
        elif length and inputs[1].constant is not None and _is_user_code(stack):
            user = _first_indexing(jaxpr, equation)
            if user and not _is_deliberate(user, call_stack(user) + outer):
                outputs, seen = self._wrap(equation, inputs, length)
        constant = inputs[0].constant if name in _KEEPS_VALUES + _PICKS_VALUES else None
        varies = any(value.varies for value in inputs)
        outputs = bind(equation, arrays) if outputs is None else outputs
        return [_Value(output, constant, varies) for output in outputs], seen

    def _visit(self, site: Site, index: Any) -> tuple[Any, Any]:
        """Note a site. Returns whether it is the chosen one, and its extreme indices."""
        self.sites.append(site)
        index = jnp.asarray(index).astype(int)
        extremes = jnp.stack(
            [index.min(initial=_NO_EXTREMES[0]), index.max(initial=_NO_EXTREMES[1])]
        )
        return self._chosen is not None and self._chosen == len(self.sites) - 1, extremes

    def _wrap(self, equation: JaxprEqn, inputs: list[_Value], length: int) -> tuple[Any, Any]:
        index = inputs[1]
        is_chosen, extremes = self._visit(
            Site(length, 1, index.constant, index.varies), index.array
        )
        (wrapped,) = bind(equation, [value.array for value in inputs])
        if self._chosen is not None:
            # The first and the last entry each stand in for one that does not exist.
            is_wrong = (index.array == -1) | (wrapped < 0) | (wrapped >= length)
            other = jnp.minimum(self._stand_in * (length - 1), length - 1).astype(wrapped.dtype)
            wrapped = jnp.where(is_chosen & is_wrong, other, wrapped)
        return [wrapped], [extremes]

    def _index(self, equation: JaxprEqn, inputs: list[_Value]) -> tuple[Any, Any]:
        name, arrays = equation.primitive.name, [value.array for value in inputs]
        shape, numbers = np.shape(arrays[0]), equation.params.get("dimension_numbers")
        if numbers is None:
            first = 1 if name == "dynamic_slice" else 2
            widths = equation.params.get("slice_sizes") or np.shape(arrays[1])
            axes, indices, given = range(len(shape)), arrays[first:], inputs[first:]
        else:
            is_gather = name == "gather"
            axes = numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims
            widths = equation.params["slice_sizes"] if is_gather else _window(equation)
            indices, given = list(jnp.moveaxis(arrays[1], -1, 0)), inputs[1:2]
        varies, seen, beyond = (any(value.varies for value in given), [], jnp.array(False))
        for place, (axis, index) in enumerate(zip(axes, list(indices), strict=True)):
            is_chosen, extremes = self._visit(Site(shape[axis], widths[axis], None, varies), index)
            seen.append(extremes)
            if self._chosen is not None:
                clipped = jnp.clip(index, 0, shape[axis] - widths[axis])
                beyond |= is_chosen & (clipped != index)
                indices[place] = jnp.where(is_chosen, clipped, index)
        if self._chosen is None:
            return None, seen
        if name[:7] == "scatter":
            return bind(equation, [arrays[0], jnp.stack(indices, -1), *arrays[2:]]), seen
        (result,) = bind(equation, arrays)
        if name == "dynamic_update_slice":
            return [jnp.where(beyond, arrays[0], result)], seen
        beyond = jnp.expand_dims(beyond, numbers.offset_dims) if numbers else beyond
        return [jnp.where(beyond, self._stand_in.astype(result.dtype), result)], seen

    def _body(
        self, jaxpr: Jaxpr, origins: list[_Value], stack: list[CodeType]
    ) -> Callable[..., Any]:
        """A jaxpr as a function of arrays. Its sites keep their numbers if JAX traces it twice."""
        first: list[int] = []

        def body(*arrays: Any) -> tuple[list[Any], list[Any]]:
            first.append(len(self.sites))
            del self.sites[first[0] :]
            values = [dataclasses.replace(m, array=a) for m, a in zip(origins, arrays, strict=True)]
            outputs, seen = self._jaxpr(jaxpr, values, stack)
            pairs = zip(outputs, jaxpr.out_avals, strict=True)
            return [jnp.asarray(value.array, aval.dtype) for value, aval in pairs], seen

        return body

    def _scan(self, equation: JaxprEqn, inputs: list[_Value], stack: list[CodeType]) -> Any:
        jaxpr, settings = equation.params["jaxpr"], equation.params
        fixed, carried = scan_counts(equation)
        whole, arrays = fixed + carried, _typed(equation, inputs)
        body = self._body(jaxpr, _in_loop(inputs, fixed, whole), stack)

        def step(carry: list[Any], row: list[Any]) -> tuple[Any, Any]:
            outputs, seen = body(*arrays[:fixed], *carry, *row)
            return outputs[:carried], (outputs[carried:], seen)

        carry, (rows, seen) = lax.scan(
            step, arrays[fixed:whole], arrays[whole:], settings["length"], settings["reverse"]
        )
        return carry + rows, list(map(_widest, seen))

    def _while(self, equation: JaxprEqn, inputs: list[_Value], stack: list[CodeType]) -> Any:
        settings, arrays = equation.params, _typed(equation, inputs)
        tested = settings["cond_nconsts"]
        fixed = tested + settings["body_nconsts"]
        origins = _in_loop(inputs, fixed, len(inputs))[tested:]
        body = functools.partial(
            self._body(settings["body_jaxpr"], origins, stack), *arrays[tested:fixed]
        )
        condition = functools.partial(jaxpr_as_fun(settings["cond_jaxpr"]), *arrays[:tested])

        def step(loop: tuple[Any, Any]) -> tuple[Any, Any]:
            carry, seen = body(*loop[0])
            return carry, [_widest(jnp.stack(pair)) for pair in zip(seen, loop[1], strict=True)]

        nothing = [jnp.asarray(_NO_EXTREMES) for _ in jax.eval_shape(body, *arrays[fixed:])[1]]
        return lax.while_loop(lambda loop: condition(*loop[0])[0], step, (arrays[fixed:], nothing))

    def _cond(self, equation: JaxprEqn, inputs: list[_Value], stack: list[CodeType]) -> Any:
        which, *arrays = _typed(equation, inputs)
        origins = [dataclasses.replace(v, varies=v.varies or inputs[0].varies) for v in inputs[1:]]
        outcomes = [self._body(b, origins, stack)(*arrays) for b in equation.params["branches"]]
        # As under `vmap`, every branch runs. Only the one that is taken counts.
        results = [outputs for outputs, _ in outcomes]
        taken = jnp.clip(which, 0, len(outcomes) - 1)
        outputs = [lax.select_n(taken, *each) for each in zip(*results, strict=True)]
        return outputs, [
            jnp.where(taken == branch, extremes, _NO_EXTREMES)
            for branch, (_, seen) in enumerate(outcomes)
            for extremes in seen
        ]


def _typed(equation: JaxprEqn, inputs: list[_Value]) -> list[Any]:
    pairs = zip(inputs, forms(equation.invars), strict=True)
    return [jnp.asarray(value.array, form.dtype) for value, form in pairs]


def _in_loop(inputs: list[_Value], start: int, end: int) -> list[_Value]:
    """What is known of a loop's inputs in any pass, where those from start to end are carried."""
    carried = _Value(None, varies=any(value.varies for value in inputs))
    return [carried if start <= i < end else value for i, value in enumerate(inputs)]


def _widest(extremes: Any) -> Any:
    return jnp.stack(
        [extremes[:, 0].min(initial=_NO_EXTREMES[0]), extremes[:, 1].max(initial=_NO_EXTREMES[1])]
    )


def _window(equation: JaxprEqn) -> list[int]:
    """How many entries along each axis one update of a scatter writes."""
    numbers, (operand, _, updates) = (
        equation.params["dimension_numbers"],
        forms(equation.invars[:3]),
    )
    sizes = (updates.shape[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return [1 if axis in single else next(sizes) for axis in range(operand.ndim)]


def _first_indexing(jaxpr: Jaxpr, equation: JaxprEqn) -> JaxprEqn | None:
    """The operation that an index is being prepared for."""
    derived = set(equation.outvars)
    for later in jaxpr.eqns:
        if not derived.isdisjoint(variables(later.invars)):
            if is_indexing(later):
                return later
            derived.update(later.outvars)
    return None
