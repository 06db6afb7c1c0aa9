"""Data from pandas, Polars or xarray, which keep their meaning inside a log density.

The library that holds the data computes whatever involves no parameter, while the density is being
traced. So labels, dates, categories, missing values and `ddof` mean what they mean outside. Each
numeric result is a JAX array as well, which enters the program as a captured constant.
"""

import copy
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import set_current_trace, take_current_trace
from jax.interpreters.partial_eval import DynamicJaxprTracer

from mcmcjax.core.axes import Axes, paired
from mcmcjax.core.frames import (
    columns_of,
    has_integer_labels,
    is_frame,
    is_table,
    labels_of,
    library_of,
    numbers_of,
    with_wide_integers,
)

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = (
    *(f"__{side}{name}__" for name in (*_ARITHMETIC, "matmul") for side in ("", "r")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert")),
)
# JAX's arrays have these too, but treat missing values, categories or `ddof` in another way.
_METHODS = ("std", "var", "sum", "prod", "mean", "min", "max", "argmin", "argmax", "cumsum", "clip")


@jax.tree_util.register_static
class Table:
    """A private copy of a data frame or a column, among a target's data."""

    def __init__(self, source: Any, name: str) -> None:
        self.source, self.name = with_wide_integers(copy.deepcopy(source)), name

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Table) and type(other.source) is type(self.source)
        return is_alike and self.source.equals(other.source)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.source.shape)

    def opened(self) -> Any:
        """What the density receives. It belongs to the trace that `staged` began."""
        with take_current_trace() as trace:
            # The density may assign to its copy.
            return _wrap(copy.copy(self.source), _Origin(self.name, trace))

    def columns(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        """The numbers in each column by name, or the codes if it is categorical."""
        named = [(name, self.source)]
        if is_frame(self.source):
            named = [(f"{name}.{label}", column) for label, column in columns_of(self.source)]
        for label, column in named:
            if (values := numbers_of(column)) is not None:
                yield label, values
            if library_of(column) == "pandas" and column.dtype == "category":
                yield label, np.asarray(getattr(column, "cat", column).codes)


def check_alignment(tables: list[Table]) -> None:
    """Refuse two pandas objects of one length that hold a label in different rows."""
    by_length: dict[int, list[Table]] = {}
    for table in (table for table in tables if labels_of(table.source) is not None):
        distinct = by_length.setdefault(len(table.source), [])
        labels = table.source.index
        if any(labels.equals(other.source.index) for other in distinct):
            continue
        for other in distinct:
            if labels.isin(other.source.index).any():
                raise ValueError(_misaligned(other.name, table.name))
        distinct.append(table)


def _misaligned(first: str, second: str) -> str:
    return (
        f"The rows of {first} and {second} have different labels. pandas would align them by "
        "label, and JAX pairs them by position. Put them in one data frame to align them, or take "
        "`.to_numpy()` of each to pair them as they stand."
    )


class _Origin(types.SimpleNamespace):
    """Which entry of the data a value comes from, and the trace that its arrays belong to."""

    def __init__(self, name: str, trace: Any) -> None:
        super().__init__(name=name, trace=trace)


class Column(DynamicJaxprTracer):
    """A JAX array that still knows the column, or the number, that it was made from.

    Arithmetic with a parameter gives one with no `source`, which keeps only its `axes`.
    """

    def __init__(self, array: Any, source: Any, origin: _Origin | None, axes: Axes | None) -> None:
        super().__init__(array._trace, array.aval, array.val, array._line_info, array.parent)
        # JAX drops a constant once its first tracer is gone.
        self._array, self._source, self._origin, self._axes = array, source, origin, axes

    __hash__ = None  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(self.aval, name):
            return super().__getattr__(name)
        if self._source is not None:
            return _wrap(getattr(self._source, name), self._origin)
        if name in ("values", "to_numpy"):
            return self._array if name == "values" else lambda: self._array
        raise AttributeError(
            f"After arithmetic with a parameter a column is a JAX array, which has no {name!r}. "
            "Apply that to the data first, or use `jax.numpy`."
        )

    def __getitem__(self, key: Any) -> Any:
        adds_axis = any(part is None for part in (key if type(key) is tuple else [key]))
        if self._source is None or _is_for_jax(key) or adds_axis:
            if has_integer_labels(self._source) and _is_traced_integer(key):
                raise ValueError(_label_or_position(self._origin.name, "an array"))  # type: ignore[union-attr]
            if self._source is None and _picks_by_label(self._axes, key):
                raise ValueError(_label_or_position("a result of arithmetic", "a label"))
            is_vector = self._axes and self._axes.library != "xarray" and self.ndim == 1
            return _with_axes(self._array[key], self._axes.unlabelled() if is_vector else None)  # type: ignore[union-attr]
        plain = _unwrap(key)
        is_ambiguous = labels_of(self._source) is not None and _is_integer(plain)
        if is_ambiguous and not self._means_labels(np.asarray(plain)):
            return _wrap(self._source.iloc[plain], self._origin)
        return _wrap(self._source[plain], self._origin)

    def __array__(self, dtype: Any = None, context: Any = None, copy: Any = None) -> np.ndarray:
        values = self._array if self._source is None else numbers_of(self._source)
        return np.asarray(values, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if _is_for_jax(inputs):
            if method != "__call__" or not any(
                isinstance(v, np.ndarray | np.generic) for v in inputs
            ):
                np.asarray(next(v for v in inputs if _is_for_jax(v)))  # raises JAX's own error
            arrays = (getattr(value, "_array", value) for value in inputs)
            return _with_axes(getattr(jnp, ufunc.__name__)(*arrays, **keywords), self._axes)
        return _call(getattr(ufunc, method), self._origin, *inputs, **keywords)

    def to_concrete_value(self) -> Any:
        # A mask that no parameter moves can select from any array.
        return np.asarray(self) if self._source is not None and self.dtype == bool else None

    def astype(self, dtype: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(dtype, str) and dtype not in np.sctypeDict:
            return _wrap(self._source.astype(dtype), self._origin)
        array = self._array.astype(dtype, *arguments, **keywords)
        if self._source is None or library_of(self._source) == "polars":
            return _with_axes(array, self._axes)
        return Column(array, self._source.astype(array.dtype), self._origin, self._axes)

    def _means_labels(self, key: np.ndarray) -> bool:
        """Whether integers are labels. If they could be positions too, both must agree."""
        labels = self._source.index
        if labels.dtype.kind not in "iu":
            return False
        if (key < 0).any() and not np.isin(key, labels).all():
            return False
        is_position = ((key >= 0) & (key < len(labels))).all()
        if is_position and (np.asarray(labels)[key] != key).any():
            raise ValueError(_label_or_position(self._origin.name, "integers" if key.ndim else key))  # type: ignore[union-attr]
        return True


def _label_or_position(name: str, key: Any) -> str:
    return (
        f"The log density indexes a pandas column of {name} with {key}, but its labels are not "
        "its positions. Write `.loc[label]` on the data, or `.values[position]`."
    )


def _picks_by_label(axes: Axes | None, key: Any) -> bool:
    labels = axes.labels[0] if axes and axes.library == "pandas" else None
    if labels is None or labels.dtype.kind not in "iu" or (labels == np.arange(len(labels))).all():
        return False
    is_known = isinstance(key, int | np.ndarray | list) and _is_integer(key)
    return bool(np.isin(key, labels).any()) if is_known else _is_traced_integer(key)


@jax.tree_util.register_pytree_node_class
class Labelled:
    """An object of the data's library that is no array of numbers, such as a column of dates."""

    def __init__(self, source: Any, origin: _Origin) -> None:
        self._source, self._origin = source, origin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _wrap(getattr(self._source, name), self._origin)

    def __getitem__(self, key: Any) -> Any:
        if not (_is_for_jax(key) or (type(key) is tuple and is_frame(self._source))):
            return _wrap(self._source[_unwrap(key)], self._origin)
        return self.__jax_array__()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._source[_unwrap(key)] = _unwrap(value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return _call(self._source, self._origin, *arguments, **keywords)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        return (_wrap(item, self._origin) for item in self._source)

    def __contains__(self, item: Any) -> bool:
        return _unwrap(item) in self._source

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._source, dtype)

    def __jax_array__(self) -> jax.Array:
        if (values := numbers_of(self._source)) is None:
            raise TypeError(
                f"The log density passes JAX a part of {self._origin.name} that is not numbers. "
                "For a column of text or a categorical one, take integer codes, such as "
                '`column.astype("category").cat.codes`. For dates, take a count, such as '
                "`(column - column.min()).dt.days`."
            )
        return _constant(values, self._origin)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [self.__jax_array__()], None

    @classmethod
    def tree_unflatten(cls, _: Any, leaves: list[Any]) -> Any:
        return leaves[0]

    __hash__ = None  # type: ignore[assignment]


@jax.tree_util.register_pytree_node_class
class Frame(Labelled):
    """A data frame. `vmap` and `scan` map over its numeric columns."""

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        columns = [(name, _wrap(column, self._origin)) for name, column in columns_of(self._source)]
        numeric = [(name, column) for name, column in columns if isinstance(column, Column)]
        return [column for _, column in numeric], tuple(name for name, _ in numeric)

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], columns: list[Any]) -> Any:
        return Rows(
            names, [_with_axes(column, Axes("pandas", (None,), (None,))) for column in columns]
        )


@jax.tree_util.register_pytree_node_class
class Rows:
    """A data frame's numeric columns, after a transformation of JAX's has taken them apart."""

    def __init__(self, names: tuple[Any, ...], columns: list[Any]) -> None:
        self._names, self._columns = names, columns

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return Rows(tuple(name), list(map(self.__getitem__, name)))
        if self._names.count(name) != 1:
            raise KeyError(f"{name!r} must name one of the numeric columns {self._names}.")
        return self._columns[self._names.index(name)]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_names", ()):
            raise AttributeError(f"Under jit, vmap or scan, a data frame has no {name!r}.")
        return self[name]

    def __matmul__(self, other: Any) -> Any:
        return self.values @ other

    def __jax_array__(self) -> jax.Array:
        return jnp.stack(self._columns, -1)

    values = property(__jax_array__)

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return self._columns, self._names

    tree_unflatten = Frame.tree_unflatten


def _delegate(name: str) -> Callable[..., Any]:
    """A method that the data's library carries out, unless only JAX can."""

    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        is_column, failure = isinstance(self, Column), None
        if self._source is not None and not _is_for_jax((*arguments, *keywords.values())):
            _check_labels(self, arguments)
            try:
                return _call(getattr(self._source, name), self._origin, *arguments, **keywords)
            except (TypeError, ValueError, AttributeError) as error:  # such as `keepdims=True`
                failure = error
        if failure and not is_column:
            raise failure
        return _in_jax(self, name, list(arguments), keywords)

    return method


def _in_jax(table: Any, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """An operator or a reduction that involves a parameter, with the library's meaning."""
    array, axes = _array_and_axes(table)
    if name in _METHODS and axes and name not in ("cumsum", "clip"):
        if name in ("std", "var"):
            keywords.setdefault("ddof", axes.ddof)
        axes = axes.reduced(keywords, arguments.pop(0) if arguments else None)
    elif "matmul" in name:
        axes = None
    elif arguments and isinstance(arguments[0], Column | Frame):
        arguments[0], others = _array_and_axes(arguments[0])
        if axes and others:
            (array, arguments[0]), axes = paired([array, arguments[0]], [axes, others])
            if axes is None:
                raise ValueError(_misaligned("a column", "one that it meets in the log density"))
        axes = axes or others
    arguments = [getattr(value, "_array", value) for value in arguments]
    return _with_axes(getattr(array, name)(*arguments, **keywords), axes)


def _array_and_axes(table: Any) -> tuple[Any, Axes | None]:
    if isinstance(table, Column):
        return table._array, table._axes
    return table.__jax_array__(), Axes.of(table._source)


for _name in _OPERATORS:
    setattr(Labelled, _name, _delegate(_name))
for _name in _OPERATORS + _METHODS:
    setattr(Column, _name, _delegate(_name))
for _convert in bool, int, float, operator.index:
    setattr(
        Column,
        f"__{_convert.__name__}__",
        lambda self, convert=_convert: convert(
            self._array if self._source is None else self._source
        ),
    )


def _check_labels(column: Any, arguments: tuple[Any, ...]) -> None:
    """Refuse to align where pairing by position would do too, and give something else."""
    labels = labels_of(column._source)
    for other in (other for other in arguments if isinstance(other, Column)):
        if labels is None or (others := labels_of(other._source)) is None:
            continue
        if (
            np.ndim(column._source) == 1
            and len(labels) == len(others)
            and not labels.equals(others)
        ):
            names = f"a column from {column._origin.name}", f"one from {other._origin.name}"  # type: ignore[union-attr]
            raise ValueError(_misaligned(*names))


def _call(function: Callable[..., Any], origin: Any, *arguments: Any, **keywords: Any) -> Any:
    return _wrap(function(*_unwrap(arguments), **_unwrap(keywords)), origin)


def _wrap(value: Any, origin: Any) -> Any:
    if type(value) is tuple:  # such as the key and the rows of a group
        return tuple(_wrap(item, origin) for item in value)
    if is_frame(value):
        return Frame(value, origin)
    is_array = is_table(value) or isinstance(value, np.ndarray | np.number | float)
    if is_array and (numbers := numbers_of(value := with_wide_integers(value))) is not None:
        return Column(_constant(numbers, origin), value, origin, Axes.of(value))
    is_own = bool(library_of(value)) and not hasattr(value, "isoformat")
    is_dtype = hasattr(value, "kind") and hasattr(value, "name") and not is_array
    return Labelled(value, origin) if (is_own and not is_dtype) or callable(value) else value


def _unwrap(value: Any) -> Any:
    if isinstance(value, Column | Labelled):
        return value if value._source is None else value._source
    if type(value) is dict:
        return {key: _unwrap(item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*_unwrap((value.start, value.stop, value.step)))
    return type(value)(map(_unwrap, value)) if type(value) in (tuple, list) else value


def _constant(values: np.ndarray, origin: _Origin) -> jax.Array:
    """A tracer for an array. A scalar gets an axis, since JAX would write it into the code."""
    dtype = {"f": float, "i": int}.get(values.dtype.kind, values.dtype)
    values = values.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)
    with set_current_trace(origin.trace):
        return jnp.asarray(values) if values.ndim else jnp.asarray(values[None]).reshape(())


def _with_axes(array: Any, axes: Axes | None) -> Any:
    is_column = axes and type(array) is DynamicJaxprTracer and 0 < array.ndim == len(axes.names)
    return Column(array, None, None, axes) if is_column else array


def _is_integer(key: Any) -> bool:
    return not isinstance(key, slice) and np.asarray(key).dtype.kind in "iu"


def _is_traced_integer(key: Any) -> bool:
    return isinstance(key, jax.Array) and key.dtype.kind in "iu"


def _is_for_jax(value: Any) -> bool:
    """Whether some arguments or an index hold a JAX array, or an index that only arrays take."""
    if isinstance(value, Column):
        return value._source is None
    if type(value) in (tuple, list):
        return any(map(_is_for_jax, value))
    return isinstance(value, jax.Array) or value is Ellipsis
