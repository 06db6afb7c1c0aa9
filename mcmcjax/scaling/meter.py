"""What a search needs of a measure of efficiency."""

import math

import numpy as np

from mcmcjax.scaling.experiment import Experiment
from mcmcjax.scaling.measurement import Measurement

BURN_IN = 128  # steps, for a state that holds more than its position determines
PILOT_CHAINS = 32


class Meter:
    """Measures an experiment at rows of settings: roughly in `pilot`, and fully in `measure`.

    proposals: how many to make in each row, unless the user gave the `steps`.
    chains, steps, doubts, is_extrapolated: of the last full measurement. A doubt is a sentence.
    """

    def __init__(self, experiment: Experiment, proposals: int, steps: int | None) -> None:
        self.experiment, self.proposals, self.given_steps = experiment, proposals, steps
        self.chains, self.seed = experiment.chains, experiment.seeds[2]
        self.steps = steps or math.ceil(proposals / (experiment.chains * experiment.walkers))
        self.doubts: list[str] = []
        self.is_extrapolated = False

    def pilot(self, rows: np.ndarray) -> Measurement:
        raise NotImplementedError

    def measure(self, rows: np.ndarray) -> Measurement:
        raise NotImplementedError

    def measure_afresh(self, rows: np.ndarray) -> Measurement:
        """On other random numbers than those which chose the rows."""
        usual, self.seed = self.seed, self.experiment.seeds[1]
        measured, self.seed = self.measure(rows), usual
        return measured

    def lengthen(self, factor: int) -> bool:
        """Make later runs longer than the user asked, if it was the user who set their length."""
        if self.given_steps is not None:
            self.steps = self.given_steps = factor * self.given_steps
        return self.given_steps is not None
