"""The automatic sampler: which kernel to start with, and what to change when it is in trouble."""

from typing import Any

import numpy as np

from mcmcjax.core.kernel import Kernel, left_support
from mcmcjax.kernels.halving import HalvingHMC
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.nuts import NUTS
from mcmcjax.sampling.chains import Chains
from mcmcjax.sampling.health import TOLERATED_DIVERGENCES, Health
from mcmcjax.sampling.record import Record
from mcmcjax.sampling.settings import Settings

AUTOMATIC_ACCEPTANCE, CAUTIOUS_ACCEPTANCE = 0.8, 0.95
LONG_STREAK = 12
SLOW = 10  # times the length that a well-tuned kernel would need
_SYMPTOMS = {
    "divergences": "divergences",
    "stuck": "a chain that stuck",
    "multimodal": "chains that sat apart",
    "slow": "slow mixing",
}


def automatic_kernel() -> Kernel:
    return HMC(target_acceptance=AUTOMATIC_ACCEPTANCE)


class Responses:
    """The changes that a run may still make, each at most once. A change discards the draws so far.

    The automatic sampler answers sharp curvature with smaller steps, which needs no new program,
    and then with `HalvingHMC`. A named kernel stays what it is, and is only tuned again if the run
    must converge.
    """

    def __init__(self, kernel: Kernel | None, settings: Settings) -> None:
        self.thoroughness = 1  # how many times the usual length the windows of tuning should be
        self._is_automatic = kernel is None
        is_free = settings.warmup != 0 and (kernel is None or settings.draws is None)
        has_open_aim = isinstance(kernel, HMC | NUTS) and kernel.target_acceptance is None
        self._can_slow_down = is_free and (kernel is None or has_open_aim)
        self._can_escalate = is_free and kernel is None
        self._can_retune = is_free and settings.warmup is None

    def __bool__(self) -> bool:
        return self._can_slow_down or self._can_escalate or self._can_retune

    def respond(self, chains: Chains, record: Record, health: Health, least: int) -> str | None:
        """Change the chains' kernel if that may help, and say why. They must then warm up again."""
        problem = health.lasting_problem()
        kind: str | None = problem.kind if problem else None
        if kind is None and self._is_automatic and _is_sticky(record.stats):
            kind = "stuck"
        if kind is None and record.length * health.growth > SLOW * least:
            kind = "slow"
        if kind is None or kind == "non_finite":
            return None
        symptom = _SYMPTOMS[kind]

        is_curvature = kind in ("divergences", "stuck")
        if is_curvature and self._can_slow_down:
            self._can_slow_down, self.thoroughness = False, 2
            self._can_retune &= not self._can_escalate
            chains.change_kernel(chains.kernel.replace(target_acceptance=CAUTIOUS_ACCEPTANCE))
            return f"raised the target acceptance to {CAUTIOUS_ACCEPTANCE}, for {symptom}."
        # Slow mixing alone is no sign of curvature, but it is after divergences.
        if self._can_escalate and not self._can_slow_down and kind != "multimodal":
            self._can_escalate, self._can_retune, self.thoroughness = False, False, 4
            stronger = HalvingHMC(target_acceptance=AUTOMATIC_ACCEPTANCE)
            chains.start(stronger, chains.states, tune=True)
            return f"changed to HalvingHMC, for {symptom}."
        if self._can_retune:
            self._can_retune, self.thoroughness = False, 4
            return f"tuned again with longer windows, for {symptom}."
        return None


def _is_sticky(stats: dict[str, Any]) -> bool:
    """Whether chains spend a share of their time that matters in long streaks of rejections."""
    if not stats or stats["accepted"].shape[1] < LONG_STREAK:
        return False
    rejected = ~stats["accepted"] & ~left_support(stats["fault"])
    in_streak = np.lib.stride_tricks.sliding_window_view(rejected, LONG_STREAK, axis=1).all(-1)
    return bool(in_streak.mean() > TOLERATED_DIVERGENCES)
