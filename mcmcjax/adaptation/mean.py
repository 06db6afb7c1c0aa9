"""The centre of a kernel's proposal or reference."""

import math
from typing import Any, Self

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import Array, namespace
from mcmcjax.core.euclidean import Point


class Mean(Adapter):
    """Sets `kernel.mean` to where the chains have been.

    If it `is_sparse`, each whitened coordinate is zero unless the chains agree that it is not. The
    errors of thousands of means would otherwise add up, where a prior's mean of zero has none.
    """

    is_sparse: bool

    @classmethod
    def start(cls, kernel: Any, states: Point, is_sparse: bool) -> tuple[Self, Any]:
        adapter = cls(is_sparse)
        return adapter, adapter._centred(kernel, states.x.mean(0), states.x)

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        x = window.states.x
        return self, self._centred(kernel, window.mean(x), window.over_time(x))

    def _centred(self, kernel: Any, mean: Array, of_each_chain: Array) -> Any:
        if self.is_sparse:
            (chains, dimension), covariance = of_each_chain.shape, kernel.covariance
            error = covariance.inverse(of_each_chain).std(0) / math.sqrt(max(chains - 1, 1))
            z, threshold = covariance.inverse(mean), 1 + math.sqrt(2 * math.log(dimension))
            mean = covariance.forward(namespace(z).where(abs(z) > threshold * error, z, 0.0))
        return kernel.replace(mean=mean)
