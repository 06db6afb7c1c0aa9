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
        self.chains = experiment.chains
        self.steps = steps or math.ceil(proposals / (experiment.chains * experiment.walkers))
        self.doubts: list[str] = []
        self.is_extrapolated = False

    def pilot(self, rows: np.ndarray) -> Measurement:
        raise NotImplementedError

    def measure(self, rows: np.ndarray) -> Measurement:
        raise NotImplementedError
