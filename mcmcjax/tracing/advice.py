"""JAX's complaints about code that it cannot trace, turned into advice."""

import contextlib
import re
import traceback
from collections.abc import Iterator

import jax

_ADVICE = {
    jax.errors.TracerBoolConversionError: (
        "branches on a parameter with Python's `if`, `while`, `and`, `or`, `min` or `max`. Write "
        "`jnp.where(condition, a, b)`, `&`, `|`, `jnp.minimum` or `jax.lax.cond` instead"
    ),
    jax.errors.TracerArrayConversionError: (
        "passes a parameter or data to NumPy or SciPy, or indexes a NumPy array with one. Write "
        "`jax.numpy` for `numpy`, `jax.scipy` for `scipy`, and `jnp.asarray(array)[index]`. "
        "Take `.values` of a data frame that is not from `data`"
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
    r"[Ii]ndex.*Labelled|<U\d|\bstr\d|has no attribute 'cat'": (
        "computes with a column of text. Pass integer codes in `data` instead, such as "
        '`column.astype("category").cat.codes`'
    ),
    "Indexer must have integer": (
        "indexes with a real number. Declare an integer parameter with mj.constraints.integer, "
        "and pass indices in `data` as integers, which a column with missing values is not"
    ),
    "Reverse-mode differentiation does not work": (
        "has a `while_loop`, or a `fori_loop` with traced bounds, which gives no gradient. Write "
        "`jax.lax.scan` over a fixed number of steps, or use a kernel that needs no gradient, such "
        "as mj.RandomWalk()"
    ),
    r"[Bb]atching rule|vmap.*not (supported|implemented)|[Cc]annot `?vmap": (
        "calls a function that `jax.vmap` cannot map over the chains. Wrap that call in "
        "`jax.custom_batching.sequential_vmap`"
    ),
    "callbacks do not support JVP": (
        "calls back to Python, which gives no gradient. Add one with `jax.custom_jvp` or "
        "mj.from_function(f, gradient=...), or use a kernel that needs none, such as "
        "mj.RandomWalk()"
    ),
    r"Labelled|__jax_array__|\bFrame\b|datetime64|timedelta64": (
        "computes with dates, a column of text or a whole data frame. Take numbers from them "
        'first, such as `column.astype("category").cat.codes`, '
        "`(dates - dates.min()).dt.days` or `frame.values`"
    ),
    r"missing 1 required positional|takes \d positional arguments? but": (
        "may take the wrong arguments. The log density, a Conditional and log_likelihood are "
        "passed the data if, and only if, the call has `data=`; observe and reference never are"
    ),
}

_KINDS_WITH_ADVICE = TypeError, IndexError, AttributeError, ValueError, NotImplementedError
AT_A_POINT = "In the log density, at"  # begins the note on an error of a Python function
_WITHOUT_JAX = (
    " Or keep it as it is, in plain Python or NumPy: mj.sample(mj.from_function(log_density), ...)."
)
# Errors from NumPy-style code that are not among JAX's own conversion errors.
_SIGNS_OF_NUMPY = r"Tracer|JAX arrays are immutable|array element with a sequence"


def is_from_python_function(error: BaseException) -> bool:
    """Whether the user's own code raised it, behind `from_function`."""
    return any(note.startswith(AT_A_POINT) for note in getattr(error, "__notes__", ()))


def _is_from_numpyro_sample(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__") == "numpyro.primitives" for frame in frames)


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Raise a `TypeError` with advice, about the function that `what` names."""
    other_way = _WITHOUT_JAX * (what == "The log density")
    try:
        yield
    except tuple(_ADVICE) as error:
        advice = next(text for kind, text in _ADVICE.items() if isinstance(error, kind))
        raise TypeError(f"{what} {advice}.{other_way}") from error
    except Exception as error:
        if is_from_python_function(error):
            raise
        if isinstance(error, AssertionError) and _is_from_numpyro_sample(error):
            raise TypeError(
                f"{what} calls numpyro.sample. Import a NumPyro model with "
                "mj.from_numpyro(model, *args)."
            ) from error
        for sign, advice in _ADVICE_BY_MESSAGE.items():
            if isinstance(error, _KINDS_WITH_ADVICE) and re.search(sign, str(error)):
                raise TypeError(f"{what} {advice}. ({error})") from error
        if other_way and re.search(_SIGNS_OF_NUMPY, str(error)):
            raise TypeError(f"{what} cannot be traced by JAX: {error}{other_way}") from error
        raise


@contextlib.contextmanager
def explaining_runtime_errors() -> Iterator[None]:
    """Raise a `ValueError` with advice, if the density throws while the chains are running."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (thrown := re.search(r"EquinoxRuntimeError: (.*)", str(error))):
            raise
        raise ValueError(
            f"The log density threw an error at a point that a chain proposed: {thrown[1]} Chains "
            "try wild points, above all early on. Pass `throw=False` to the solver, and return "
            "`jnp.where(solution.result == RESULTS.successful, value, -jnp.inf)`."
        ) from error
