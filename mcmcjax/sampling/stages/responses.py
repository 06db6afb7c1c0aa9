"""The automatic sampler: which kernel to start with, and what to change when it is in trouble."""

import copy
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.core.arrays import PyTree, is_continuous
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.resumable import Resumable
from mcmcjax.kernels.automatic import AUTOMATIC_ACCEPTANCE, kernel_for
from mcmcjax.kernels.halving import HalvingHMC
from mcmcjax.kernels.harmonic import HarmonicHMC
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.nuts import NUTS
from mcmcjax.kernels.tempering import Tempering
from mcmcjax.sampling.checks.health import Health
from mcmcjax.sampling.checks.symptoms import TOLERATED_DIVERGENCES, lasting_problem
from mcmcjax.sampling.motion.chains import Chains
from mcmcjax.sampling.settings import Settings

CAUTIOUS_ACCEPTANCE = 0.95
SLOW = 10  # times the length that a well-tuned kernel would need
_SYMPTOMS = {
    "divergences": "divergences",
    "stuck": "a chain that stuck",
    "multimodal": "chains that sat apart",
    "slow": "slow mixing",
}


class Responses(Resumable):
    """The changes that a run may still make, each at most once. A change discards the draws so far.

    The automatic sampler answers sharp curvature with smaller steps, which needs no new program,
    and then with `HalvingHMC`. A named kernel stays what it is, and is only tuned again if the run
    must converge.
    """

    saved = ("thoroughness", "has_escalated", "_can_slow_down", "_can_escalate", "_can_retune")

    def __init__(self, kernel: Kernel | None, position: PyTree, settings: Settings) -> None:
        self._named, self._position = kernel, position
        self.thoroughness = 1  # how many times the usual length the windows of tuning should be
        self.has_escalated = False
        is_free = settings.warmup != 0 and (kernel is None or settings.length.draws is None)
        trajectories = list(filter(_has_trajectories, _kernels(self.kernel())))
        has_open_aim = kernel is None or all(k.target_acceptance is None for k in trajectories)
        is_default_tempering = isinstance(kernel, Tempering) and kernel.kernel is None
        self._can_slow_down = is_free and (
            (has_open_aim and bool(trajectories)) or is_default_tempering
        )
        self._can_escalate = self._can_slow_down and kernel is None
        self._can_retune = is_free and settings.warmup is None

    def __bool__(self) -> bool:
        return self._can_slow_down or self._can_escalate or self._can_retune

    def kernel(self) -> Kernel:
        """The kernel to run now, before any tuning."""
        if self._named is not None:
            return self._named
        if self.has_escalated:
            return kernel_for(self._position, HalvingHMC(target_acceptance=AUTOMATIC_ACCEPTANCE))
        if all(map(is_continuous, jax.tree.leaves(self._position))):
            return HarmonicHMC()
        return kernel_for(self._position, HMC(target_acceptance=AUTOMATIC_ACCEPTANCE))

    def exhausted(self) -> Self:
        """A copy that makes no more changes."""
        twin = copy.copy(self)
        twin._can_slow_down = twin._can_escalate = twin._can_retune = False
        return twin

    def respond(self, chains: Chains, health: Health, least: int) -> str | None:
        """Change the chains' kernel if that may help, and say why. They must then warm up again."""
        kind = self._trouble(health, least) if self else None
        if kind not in _SYMPTOMS:
            return None
        symptom = _SYMPTOMS[kind]

        if kind in ("divergences", "stuck") and self._can_slow_down:
            self._can_slow_down, self.thoroughness = False, 2
            self._can_retune &= not self._can_escalate
            chains.change_kernel(jax.tree.map(_cautious, chains.kernel, is_leaf=_has_trajectories))
            return f"raised the target acceptance to {CAUTIOUS_ACCEPTANCE}, for {symptom}."
        # Slow mixing alone is no sign of curvature, but it is after divergences.
        if self._can_escalate and not self._can_slow_down and kind != "multimodal":
            self._can_escalate, self._can_retune, self.thoroughness = False, False, 4
            self.has_escalated = True
            chains.start(self.kernel(), chains.states, tune=True)
            return f"changed to HalvingHMC, for {symptom}."
        if self._can_retune:
            self._can_retune, self.thoroughness = False, 4
            return f"tuned again with longer windows, for {symptom}."
        return None

    def _trouble(self, health: Health, least: int) -> str | None:
        if problem := lasting_problem(health):
            return problem.kind
        record = health.record
        transitions = record.tally.steps * record.chains
        if self._named is None and record.in_long_streaks > TOLERATED_DIVERGENCES * transitions:
            return "stuck"
        return "slow" if record.length * health.mixing_growth > SLOW * least else None


def _has_trajectories(node: Any) -> bool:
    return isinstance(node, HMC | NUTS)


def _kernels(kernel: Kernel) -> list[Any]:
    return jax.tree.leaves(kernel, is_leaf=_has_trajectories)


def _cautious(node: Any) -> Any:
    if not _has_trajectories(node):
        return node
    return node.replace(target_acceptance=np.full_like(node.target_acceptance, CAUTIOUS_ACCEPTANCE))
