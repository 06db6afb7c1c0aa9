"""Several kernels, each in turn."""

from collections.abc import Iterable
from typing import Any, Self

from mcmcjax.core.arrays import Array
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.noise import Noise, seed_of
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.kernels.blockwise import Blockwise, GibbsInfo, Whole, check_part, overall, update


class Cycle(Blockwise):
    """Apply each of `kernels` in turn, to all the parameters (Tierney 1994), each tuned apart."""

    kernels: Any

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not (isinstance(self.kernels, list | tuple) and self.kernels):
            raise TypeError(f"{name} takes a list of kernels, such as [mj.HMC(), mj.Slice()].")
        for kernel in self.kernels:
            check_part(name, kernel)
        self._set("kernels", tuple(self.kernels))

    def __getitem__(self, index: int) -> Kernel:
        """One of the kernels, such as the tuned `fit.kernel[0]`."""
        return self.kernels[index]

    @property
    def parts(self) -> tuple[Whole, ...]:
        return tuple(Whole("", kernel, str(index)) for index, kernel in enumerate(self.kernels))

    def with_kernels(self, kernels: Iterable[Kernel]) -> Self:
        return self.with_arrays(kernels=tuple(kernels))

    def step(self, key: Array, target: LogDensity, state: Any) -> tuple[Any, GibbsInfo]:
        noise = Noise(seed_of(key))
        infos: dict[str, Any] = {}
        for index, part in enumerate(self.parts):
            state, infos = update(part, noise.stream(index), Target.of(target), state, infos)
        return state, overall(infos)
