"""What a run may change when its first draws show trouble. Each change discards those draws."""

from typing import Literal, NamedTuple, Self

from mcmcjax.api.checks.health import Health
from mcmcjax.api.checks.symptoms import TOLERATED_DIVERGENCES, lasting_problem
from mcmcjax.api.describe import listing
from mcmcjax.api.settings import Settings
from mcmcjax.api.survey.sketch import MOST_COMPONENTS, Sketch
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.kernel import Kernel
from mcmcjax.kernels.automatic import CAUTIOUS_ACCEPTANCE, automatic_kernel, trajectory_kernels
from mcmcjax.kernels.tempering import Tempering

type Remedy = Literal["caution", "halving", "retuning", "jumps"]

_SLOW = 10  # times the length that a well-tuned kernel would need
_MOST_SKETCHES = 3
_SYMPTOMS = {
    "divergences": "divergences",
    "stuck": "a chain that stuck",
    "multimodal": "chains that sat apart",
    "slow": "slow mixing",
}
_ACTIONS = {
    "caution": f"raised the target acceptance to {CAUTIOUS_ACCEPTANCE}",
    "halving": "changed to HalvingHMC",
    "retuning": "tuned again with longer windows",
}


class Remedies(NamedTuple):
    """The changes that are left, each for one use, and the last that was made.

    The automatic sampler answers sharp curvature with smaller steps, which needs no new program,
    and then with `HalvingHMC`. It answers separate modes with jumps. A named kernel stays what it
    is, and is only tuned again if the run must converge.
    """

    left: tuple[Remedy, ...] = ()
    last: Remedy | None = None
    jumps: int = 0  # how many more times the run may take up a new sketch of the modes
    has_gradient: bool = True

    @classmethod
    def of(
        cls, kernel: Kernel | None, position: PyTree, settings: Settings, has_gradient: bool = True
    ) -> Self:
        if settings.warmup == 0 or not (kernel is None or settings.length.draws is None):
            return cls()
        parts = trajectory_kernels(kernel or automatic_kernel(position))
        has_open_aim = (
            has_gradient
            and bool(parts)
            and (kernel is None or all(k.target_acceptance is None for k in parts))
        )
        allowed: dict[Remedy, bool] = {
            "caution": has_open_aim or (isinstance(kernel, Tempering) and kernel.kernel is None),
            "halving": has_open_aim and kernel is None,
            "retuning": settings.warmup is None,
        }
        left = tuple(remedy for remedy, is_allowed in allowed.items() if is_allowed)
        return cls(left, None, _MOST_SKETCHES if kernel is None else 0, has_gradient)

    @property
    def thoroughness(self) -> int:
        """How many times the usual length the windows of tuning should be."""
        return {None: 1, "jumps": 1, "caution": 2}.get(self.last, 4)

    def for_jumps(self, sketch: Sketch | None) -> tuple[Self, str] | None:
        """The remedies and the event, if the run may jump between the components of a sketch."""
        if not (
            self.jumps and sketch and len(weights := sketch.mixture.weights) <= MOST_COMPONENTS
        ):
            return None
        rough = listing([f"{weight:.2g}" for weight in sorted(weights, reverse=True)])
        event = f"added jumps between {len(weights)} modes or tails, of rough weights {rough}."
        # The trouble so far may have come from the modes, so the other remedies start afresh.
        left: tuple[Remedy, ...] = ("caution", "halving") if self.has_gradient else ("retuning",)
        return self._replace(left=left, last="jumps", jumps=self.jumps - 1), event

    def after(self, health: Health, least_length: int) -> tuple[Self, str] | None:
        """The remedies once one has been chosen for the draws so far, and that event in words."""
        kind = _trouble(health, least_length) if self.left else None
        suits = {
            "caution": kind in ("divergences", "stuck"),
            # Slow mixing alone is no sign of curvature, but it is after divergences.
            "halving": "caution" not in self.left and kind != "multimodal",
            "retuning": True,
        }
        remedy = next((remedy for remedy in self.left if suits[remedy]), None)
        if kind not in _SYMPTOMS or remedy is None:
            return None
        # Each change tunes again, so the automatic sampler has no further use for a retuning.
        used = {remedy, "retuning"} if "halving" in self.left else {remedy}
        left = tuple(other for other in self.left if other not in used)
        return self._replace(left=left, last=remedy), f"{_ACTIONS[remedy]}, for {_SYMPTOMS[kind]}."


def _trouble(health: Health, least_length: int) -> str | None:
    if problem := lasting_problem(health):
        return problem.kind
    record = health.record
    if record.tally.in_long_streaks > TOLERATED_DIVERGENCES * record.tally.steps * record.chains:
        return "stuck"
    return "slow" if record.length * health.mixing_growth > _SLOW * least_length else None
