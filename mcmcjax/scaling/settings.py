"""The numeric fields of a kernel that a study varies, and the range of each."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, logit

from mcmcjax.core.kernel import Kernel, check_kernel
from mcmcjax.core.module import Module

STEP_SIZE = "step_size"
MOST_SETTINGS = 2
_LARGEST_COUNT = 1024
# How near to its ends a share goes. A chain takes 1/(1 − α) steps to forget a persistence α.
_LEAST_SHARE, _LEAST_REMAINDER = 1e-3, 0.01


class Scale(NamedTuple):
    """A map of a setting's values onto an axis, along which a peak is roughly a parabola."""

    to_axis: Callable[[Any], Any]
    to_value: Callable[[Any], Any]


LOG, LOGIT, SIGNED = Scale(np.log, np.exp), Scale(logit, expit), Scale(np.arcsinh, np.sinh)


class Setting(NamedTuple):
    """A field, by its dotted name, with the value that a search starts from and its range."""

    name: str
    start: float
    low: float = 0.0
    high: float = math.inf
    scale: Scale = LOG
    is_count: bool = False

    @property
    def limits(self) -> np.ndarray:
        """The range along the axis."""
        with np.errstate(divide="ignore"):
            return self.scale.to_axis(np.array([self.low, self.high]))

    @property
    def may_be_a_share(self) -> bool:
        """Whether only running the kernel can tell if the field must stay below 1."""
        is_open = self.scale is LOG and self.high == math.inf
        return is_open and self.start <= 1 and not self.is_step_size

    @property
    def is_step_size(self) -> bool:
        return self.name.endswith(STEP_SIZE)

    def within(self, low: float, high: float, reaches_one: bool = False) -> Self:
        """The setting with this range, and the scale that suits it."""
        scale = SIGNED if low < 0 else LOG
        if self.is_count:
            low, high = max(math.ceil(low), 1), math.floor(min(high, _LARGEST_COUNT))
        elif low >= 0 and high <= 1 and not (self.is_step_size or reaches_one):
            remainder = min(
                _LEAST_REMAINDER, (1 - low) / 10, 1 - self.start if self.start < 1 else 1
            )
            least = min(_LEAST_SHARE * high, self.start if self.start > 0 else 1)
            scale, low, high = LOGIT, low or least, high if high < 1 else 1 - remainder
        start = float(np.clip(self.start, low, high))
        return self._replace(start=start, low=low, high=high, scale=scale)


def settings_of(kernel: Kernel, tune: Any) -> tuple[Setting, ...]:
    """What `tune` names: None, a field, some fields, or a dict of their ranges. Step size first."""
    check_kernel(kernel)
    names = (
        [] if tune is None else list(tune) if isinstance(tune, list | tuple | Mapping) else [tune]
    )
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            'tune must name fields of the kernel, as in "step_size", ("step_size", "persistence") '
            f'or {{"persistence": (0.5, 0.99)}}, got {tune!r}.'
        )
    if len(names) > MOST_SETTINGS or len(set(names)) < len(names):
        raise ValueError(f"tune takes at most {MOST_SETTINGS} different fields, got {names}.")
    ranges = tune if isinstance(tune, Mapping) else {}
    settings = [_setting(kernel, name, ranges.get(name)) for name in names]
    return tuple(sorted(settings, key=lambda setting: not setting.is_step_size))


def with_settings(owner: Any, values: Mapping[str, Any]) -> Any:
    """A copy of a kernel with new values for fields, which may lie inside other fields."""
    for name, value in values.items():
        first, _, rest = name.partition(".")
        value = with_settings(_parts(owner)[first], {rest: value}) if rest else value
        if isinstance(owner, Module):
            owner = owner.replace(**{first: value})
        elif dataclasses.is_dataclass(owner):
            owner = dataclasses.replace(owner, **{first: value})  # type: ignore[type-var]
        else:
            owner = type(owner)((_parts(owner) | {first: value}).values())
    return owner


def own_step_size(kernel: Kernel) -> float | None:
    """The kernel's step size, if it has one."""
    step_size: Any = getattr(kernel, STEP_SIZE, None)
    if np.ndim(step_size):
        raise ValueError("step_size must be one number. Put unequal scales in covariance.")
    return None if step_size is None else float(step_size)


def _parts(owner: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(owner):
        return {field.name: getattr(owner, field.name) for field in dataclasses.fields(owner)}
    return {str(i): part for i, part in enumerate(owner)} if type(owner) in (tuple, list) else {}


def _is_number(value: Any) -> bool:
    is_array = hasattr(value, "dtype") and value.shape == () and value.dtype.kind in "iuf"
    return is_array or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def _numeric_fields(owner: Any, prefix: str = "") -> list[str]:
    names = []
    for name, value in _parts(owner).items():
        is_numeric = value is None or _is_number(value)
        names += [prefix + name] if is_numeric else _numeric_fields(value, f"{prefix}{name}.")
    return names


def _setting(kernel: Kernel, name: str, given_range: Any) -> Setting:
    if name == STEP_SIZE:
        own_step_size(kernel)
    if name not in (known := _numeric_fields(kernel)):
        raise TypeError(
            f"{type(kernel).__name__} has no numeric field named {name}. Give tune= one of "
            f"{known}, or None to measure the kernel as it is."
        )
    *path, field = name.split(".")
    owner: Any = kernel
    for part in path:
        owner = _parts(owner)[part]
    value = _parts(owner)[field]

    def takes(trial: float) -> bool:
        try:
            with_settings(kernel, {name: trial})
        except TypeError, ValueError:
            return False
        return True

    annotation = getattr(owner, "__dataclass_fields__", {}).get(field)
    is_declared_whole = annotation is not None and annotation.type in (int, int | None, "int")
    is_count = is_declared_whole or (takes(2) and not takes(1.5) and not takes(0.5))
    start = float(value) if value else 1.0 if is_count or field == STEP_SIZE else 0.5
    setting = Setting(name, start, is_count=is_count)
    bounds = getattr(owner, f"{field}_bounds", None)
    if bounds is None:
        may_be_negative = start < 0 or (given_range is not None and takes(-1.0))
        bounds = -math.inf if may_be_negative else 0.0, math.inf if is_count or takes(1.5) else 1.0
    asked = bounds if given_range is None else _checked_range(name, given_range)
    low, high = float(max(bounds[0], asked[0])), float(min(bounds[1], asked[1]))
    if not low < high:
        raise ValueError(f"{name} can take no range of values within {asked}.")
    setting = setting.within(low, high, given_range is not None and high == 1 and takes(1.0))
    with_settings(kernel, {name: int(setting.start) if is_count else setting.start})
    return setting


def _checked_range(name: str, given: Any) -> tuple[float, float]:
    ends = np.asarray(given)
    if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not ends[0] < ends[1]:
        raise ValueError(f"The range of {name} must be (low, high) with low < high, got {given!r}.")
    return float(ends[0]), float(ends[1])
