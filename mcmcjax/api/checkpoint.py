"""A sampler's progress as plain values: the leaves of its run, and what the host knows."""

import copy
import dataclasses
from typing import Any

import jax
import numpy as np

from mcmcjax.adaptation.scales import Group
from mcmcjax.api.draws import Draws
from mcmcjax.api.goal import Goal
from mcmcjax.api.problems import Problem
from mcmcjax.api.remedies import Remedies
from mcmcjax.api.reparameterization import Searches
from mcmcjax.api.sampler import Sampler
from mcmcjax.api.settings import Length
from mcmcjax.api.status import Status
from mcmcjax.api.survey.sketch import Sketch
from mcmcjax.api.survey.survey import Survey
from mcmcjax.core.arrays import rebuild
from mcmcjax.core.autoregressive import Autoregressive
from mcmcjax.core.field import Field, Level, SparseRoot
from mcmcjax.core.machine import fetch
from mcmcjax.core.mixture import Mixture
from mcmcjax.core.preconditioner import Diagonal
from mcmcjax.core.transform import Composed
from mcmcjax.core.triangular import Affine, Conditional, Effects, Leading, Scaled, Warp
from mcmcjax.diagnostics.moments import Moments, Sums
from mcmcjax.engine.evidence import Tally
from mcmcjax.engine.landmarks import Landmarks

RECORDS = (
    *(Goal, Length, Problem, Remedies, Status, Sums, Tally),
    *(Landmarks, Mixture, Sketch, Survey),
    *(Affine, Effects, Leading, Scaled, Composed, Conditional, Group, Searches, Warp),
    *(Autoregressive, Diagonal, Field, Level, SparseRoot),
)


def snapshot(sampler: Sampler) -> dict[str, Any]:
    """All but the draws, which a store holds as arrays of their own."""
    kept, backend = sampler.record.kept, sampler.backend
    return {
        "leaves": list(map(np.asarray, fetch(jax.tree.leaves(sampler.run)))),
        "status": sampler.status,
        "tally": sampler.record.tally,
        "cost": (backend.evaluations, backend.compile_seconds),
        "moments": (fetch(kept.sums), kept.length, kept.batch_length)
        if isinstance(kept, Moments)
        else None,
    }


def restore(sampler: Sampler, saved: dict[str, Any], groups: dict[str, Any]) -> None:
    """Put a new sampler where a snapshot stood, with the draws in `groups`."""
    status, backend = saved["status"], sampler.backend
    # The same steps as the first time give the run its structure.
    if status.is_halving or status.jumps or status.transform:
        sampler.status = copy.copy(status)
        sampler.change_kernel()
        sampler.start_warm_up()
    if status.stage != "warmup" and sampler.status.stage == "warmup":
        sampler.start_sampling()
    sampler.run, sampler.status = backend.adopt(rebuild(sampler.run, saved["leaves"])), status
    backend.evaluations, backend.compile_seconds = saved["cost"]
    kept = sampler.record.kept
    if isinstance(kept, Moments):
        kept.sums, kept.length, kept.batch_length = saved["moments"]
    elif saved["tally"].steps >= sampler.settings.thin:
        kept = Draws(
            sampler.record.layout.structure.unflatten(groups["posterior"].values()),
            groups["sample_stats"],
        )
    sampler.record = dataclasses.replace(
        sampler.record, kept=kept, run=sampler.run, tally=saved["tally"]
    )
