"""Tuning from all chains at once. `adapter_for` picks what to tune in a kernel."""

import functools
from typing import Any

from mcmcjax.adaptation.adapter import Adapter, Combined
from mcmcjax.adaptation.covariance import Covariance
from mcmcjax.adaptation.step_size import StepSize, StepSizeIfRejecting
from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.preconditioner import Preconditioner


@functools.singledispatch
def adapter_for(kernel: Kernel, states: Any) -> tuple[Adapter, Kernel]:
    """The adapter of a kernel, and the kernel as it enters the warm-up.

    A kernel with more to tune registers its own rule here.
    """
    if getattr(kernel, "step_size", None) is None:
        return Adapter(), kernel
    return StepSizeIfRejecting.of(kernel, states), kernel


@adapter_for.register(EuclideanKernel)
def euclidean_adapter(
    kernel: EuclideanKernel, states: Point, step_size: type[StepSize] = StepSize
) -> tuple[Combined, Any]:
    """Tune the step size, and learn the covariance unless it is given."""
    form = kernel.covariance
    kernel = kernel.completed(states.x.shape[-1])
    tuner = step_size.start(states)
    if isinstance(form, Preconditioner):
        return Combined((tuner,)), kernel
    covariance, kernel = Covariance.start(kernel, form, states)
    return Combined((tuner, covariance)), kernel
