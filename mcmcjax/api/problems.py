"""How a run says that its draws cannot be trusted."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, Literal

type Kind = Literal[
    "divergences",
    "improper",
    "infinite_density",
    "multimodal",
    "nan_gradient",
    "nan_proposal",
    "non_finite",
    "not_converged",
    "out_of_time",
    "round_off",
    "stuck",
    "unfinished",
]


@dataclasses.dataclass(frozen=True)
class Problem:
    """One reason not to trust a run. `kind` is stable; the wording of the rest may change."""

    kind: Kind
    cause: str
    remedy: str

    @property
    def is_fatal(self) -> bool:
        """Whether even a run of a fixed length ends here, since its draws would mean nothing."""
        return self.kind in ("round_off", "nan_proposal")

    def __str__(self) -> str:
        return f"[{self.kind}] {self.cause} {self.remedy}"


class SamplingError(RuntimeError):
    """A run did not meet its target. `fit` holds what was drawn, and `fit.problems` says why."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run. `fit` holds what was drawn, marked as unfinished."""

    def __init__(self, fit: Any) -> None:
        super().__init__("Stopped. What was drawn is in this error's .fit: sys.last_value.fit.")
        self.fit = fit


class SamplingWarning(UserWarning):
    """A run of a fixed length came back with a `Problem`."""


def warn(message: str) -> None:
    """A `SamplingWarning` that points at the user's own line."""
    warnings.warn(message, SamplingWarning, skip_file_prefixes=(str(Path(__file__).parent),))
