"""How the chains are shared among devices, cores and groups, and how long their blocks are."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.api.model import Model
from mcmcjax.api.slices import Slices
from mcmcjax.core import precision
from mcmcjax.core.arrays import PyTree, count_chains, count_values, is_continuous, take
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.machine import count_cores, working_memory
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.sharding import Sharding

# With fewer chains on a CPU, NumPy does all but the transitions in less time than compiling takes.
_LEAST_CHAINS_ON_A_DEVICE = 2048
# A core gets a slice of its own if that has this many numbers to compute in each evaluation.
_LEAST_WORK_FOR_A_CORE, _LEAST_CHAINS_FOR_A_CORE = 1 << 16, 2
_USUAL_ROWS, _MOST_ROWS = 64, 512  # of a tuning block
_MOST_SAMPLING_ROWS, _USUAL_STEPS = 1 << 15, 16
# By whether it runs on a CPU: the numbers that a block may record, and those that it may compute,
# which take well under a second, so that Ctrl-C and checkpoints need not wait.
_VALUES_PER_BLOCK = {True: 1 << 20, False: 1 << 23}
_WORK_PER_BLOCK = {True: 1 << 28, False: 1 << 34}
_PYTHON_BATCHES = 16  # in a block, since what they cost is not known


def count_threads(chains: int, work: int, cores: float | None = None) -> int:
    """How many cores some chains keep busy, given the work of one evaluation of them all."""
    most = min(work // _LEAST_WORK_FOR_A_CORE, chains // _LEAST_CHAINS_FOR_A_CORE)
    return max(int(min(cores or count_cores(), most)), 1)


@dataclasses.dataclass(frozen=True)
class Placement:
    on_cpu: bool
    uses_numpy: bool
    slices: Slices
    sharding: Sharding
    at_once: int | None  # evaluations of one chain, if not all of them fit in memory together
    work: int  # of one evaluation of all chains
    observed: int  # the numbers that `observe` computes on the device for one row

    @classmethod
    def of(cls, model: Model, kernel: Kernel, positions: PyTree, devices: Sequence[Any]) -> Self:
        chains, position = count_chains(positions), take(positions, 0)
        on_cpu = precision.platform() == "cpu"
        on_one_cpu = on_cpu and len(devices) == 1
        at_once = kernel.evaluations_at_once(model.target, position)

        # A sweep evaluates the density again for each discrete entry.
        sweep = 1 + sum(u.size for u in jax.tree.leaves(position) if not is_continuous(u))
        is_free = on_one_cpu and not kernel.couples_chains
        threads = count_threads(chains, chains * at_once * sweep * model.work) if is_free else 1
        # A Python function gets all chains in one batch, and may not be safe in threads.
        slices = Slices(chains, math.ceil(chains / (1 if model.functions else threads)))

        # CPU devices and threads all draw on the same memory.
        sharers = len(slices.firsts) * (len(devices) if on_cpu else 1)
        room = working_memory(devices[0]) // sharers // (model.footprint * model.dtype.itemsize)
        # XLA gives each of the several evaluations in a composite kernel its own memory.
        room = max(room // (1 if at_once == 1 else 4), 1)
        groups = math.ceil(math.ceil(slices.width / len(devices)) / max(room // at_once, 1))
        sharding = Sharding.over(devices, groups) if len(devices) > 1 else Sharding(None, groups)

        uses_numpy = on_one_cpu and (chains < _LEAST_CHAINS_ON_A_DEVICE or bool(model.functions))
        observed = chains * model.recorded.size if model.recorded and not uses_numpy else 0
        most = room if at_once > room else None
        work = (
            _WORK_PER_BLOCK[on_cpu] // _PYTHON_BATCHES if model.functions else chains * model.work
        )
        return cls(on_cpu, uses_numpy, slices, sharding, most, work, observed)

    def tuning_rows(self, chains: Chains) -> int:
        rows = _VALUES_PER_BLOCK[self.on_cpu] // count_values(chains.states)
        # Small states get more rows, to outlast the host's fixed cost of a block.
        return int(max(np.clip(rows, 1, _USUAL_ROWS), min(rows // 16, _MOST_ROWS)))

    def sampling_rows(self, chains: Chains) -> int:
        """The most rows of a sampling block. They ignore the tuning, so that a refit reuses it."""
        values = max(count_values(chains.states.position), self.observed)
        brief = self.brief_steps(chains.kernel.static_evaluations() or _USUAL_STEPS)
        return max(min(_VALUES_PER_BLOCK[self.on_cpu] // values, _MOST_SAMPLING_ROWS, brief), 1)

    def brief_steps(self, evaluations: float) -> int:
        """How many transitions of so many evaluations take well under a second."""
        return max(int(_WORK_PER_BLOCK[self.on_cpu] // (evaluations * self.work)), 1)
