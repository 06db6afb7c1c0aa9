"""A sampler whose transitions a batch can make for it."""

from typing import Any

import numpy as np

from mcmcjax.adaptation.window import Phase
from mcmcjax.api.backend import Backend
from mcmcjax.api.checks.faults import find_fault, read_block
from mcmcjax.api.checks.round_off import find_round_off
from mcmcjax.api.model import Model
from mcmcjax.api.sampler import Sampler
from mcmcjax.api.settings import Settings
from mcmcjax.api.starts import Starts
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.kernel import Kernel
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block, Tally
from mcmcjax.engine.run import WarmUp
from mcmcjax.engine.schedule import Schedule


class Member(Sampler):
    """It judges its draws as any sampler does, and can go on alone from wherever it stands.

    `peer` is a member with a model of the same form, whose compiled programs it shares.
    """

    def __init__(
        self, model: Model, starts: Starts, settings: Settings, peer: Member | None
    ) -> None:
        self._shared = peer and peer.backend
        super().__init__(model, starts, settings)
        self.is_plain = False  # whether the batch's screen stands in for its own quick survey
        self.screened = 0  # how many of its landmarks that has looked at

    def _new_backend(self, kernel: Kernel, positions: PyTree) -> Backend:
        return _SharedBackend(
            self._shared, self.model, kernel, positions, self.settings.devices, True
        )

    def start_warm_up(self) -> None:
        self.is_plain = False
        super().start_warm_up()

    def start_tuned(self, chains: Chains) -> None:
        """Begin to draw, from where the batch's warm-up ended."""
        self.run, self.status.clock = self.run._replace(chains=chains), int(chains.clock)
        self.start_sampling()
        self.is_plain = True

    @property
    def steps_to_a_check(self) -> int:
        """Zero if it has finished, or must go on alone."""
        status = self.status
        if status.stage != "sampling" or status.fault:
            return 0
        steps = status.goal.next_check * self.settings.thin - self.record.tally.steps
        return steps if steps <= self._affordable_steps() else 0

    def take(self, chains: Chains, block: Block) -> None:
        """Keep the draws of a block that led to some chains, and look for faults in it."""
        status, backend, is_first = self.status, self.backend, not self.record.tally.steps
        self.run, reading = read_block(backend, self.run._replace(chains=chains), block)
        tally = Tally().plus(reading.tally)
        backend.evaluations += tally.evaluations * chains.size
        status.clock += tally.steps
        status.evaluations_per_step = max(tally.evaluations / tally.steps, 1.0)
        status.fault = find_fault(
            backend, self.run, block, reading, Phase.SAMPLE, self._has_open_indices
        )
        status.survey = status.survey.noting(backend, chains, block)
        self.record.kept.reserve(status.goal.wanted.draws or status.goal.next_check)
        self.record = self.record.add(self.run, block.rows, tally, self.settings.thin)
        if is_first and not status.fault:
            # A lone run makes these two checks on a window of its warm-up.
            schedule = Schedule.of(None)._replace(length=np.array(1), done=np.array(tally.steps))
            window = WarmUp(schedule, None, block.rows)  # type: ignore[arg-type]
            status.fault = find_round_off(backend, self.run._replace(warm_up=window))
            if not status.fault:
                self._starts_over_with_a_map(block)

    @property
    def is_due(self) -> bool:
        """Whether it has drawn up to a check."""
        return self.status.stage == "sampling" and self.record.length == self.status.goal.next_check

    def judge(self, block: Block) -> None:
        self._judge(block, is_short=False)

    def _jumps_after_survey(self, block: Block, depth: int, can_start_over: bool) -> bool:
        if self.is_plain and depth == 1:
            return False
        return super()._jumps_after_survey(block, depth, can_start_over)


class _SharedBackend(Backend):
    def __init__(self, shared: Backend | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        # One member's few chains are quicker to judge on the host, whatever the device.
        self.uses_numpy = True
        if shared:
            self._blanks, self._compilations = shared._blanks, shared._compilations

    def _standing_still(self, *_: Any, **__: Any) -> None:
        """That would compile a lone run's transitions, which most members never need."""
