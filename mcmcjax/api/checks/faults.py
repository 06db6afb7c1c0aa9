"""Signs, in any block of a run, that the density itself is at fault. More draws cannot help."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mcmcjax.adaptation.window import Phase, typical_drop
from mcmcjax.api import describe
from mcmcjax.api.backend import Backend
from mcmcjax.api.checks.edges import find_lost_region
from mcmcjax.api.checks.float32 import find_changed_model
from mcmcjax.api.problems import Problem
from mcmcjax.core.arrays import namespace, take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Fault
from mcmcjax.core.layout import named_leaves
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.evidence import Block, Tally
from mcmcjax.engine.run import Run, absorb
from mcmcjax.engine.runaway import is_far_out, runaway
from mcmcjax.tracing import entries
from mcmcjax.tracing.indices import check_indices, outermost

# Where proposals cannot be rebuilt: a larger share of NaN gradients is no mere overflow in a tail.
_TOLERATED_NAN_GRADIENTS = 0.002


class BlockReading(NamedTuple):
    """All that the host reads of a block in which nothing went wrong."""

    tally: Tally
    is_far_out: Any


def read_block(backend: Backend, run: Run, block: Block) -> tuple[Run, BlockReading]:
    run, reading = backend.call(_absorb, run, block, often=True)
    return run, backend.fetch(reading)


def _absorb(run: Run, block: Block) -> tuple[Run, BlockReading]:
    run, tally = absorb(run, block)
    return run, BlockReading(tally, is_far_out(run.chains.states))


def find_fault(
    backend: Backend,
    run: Run,
    block: Block,
    reading: BlockReading,
    phase: Phase,
    checks_indices: bool,
) -> Problem | None:
    """The first fault of the user's functions that shows in a block."""
    if checks_indices:
        check_indices(backend.target.density, backend.model.target, backend.get(_outermost, block))
    counts, is_burnt_in = reading.tally.faults, phase != Phase.BURN_IN

    def examples(*faults: Fault) -> Rows:
        """Some of the transitions that had such a fault."""
        rows = backend.get(Block.examples, block, np.isin(np.arange(len(Fault)), faults))
        return take(rows, slice(counts[list(faults)].sum()))

    fault = None
    if counts[Fault.NAN_PROPOSAL]:
        fault = _nan_proposal(backend, examples(Fault.NAN_PROPOSAL))
    if not fault and reading.is_far_out:
        fault = _improper(backend, run)
    if not fault and counts[Fault.INFINITE_DENSITY]:
        fault = _infinite_density(backend, examples(Fault.INFINITE_DENSITY))
    if not fault and is_burnt_in and (count := counts[Fault.NAN_GRADIENT]):
        is_common = count > max(_TOLERATED_NAN_GRADIENTS * block.steps * run.chains.size, 1)
        fault = _nan_gradient(backend, run, examples(Fault.NAN_GRADIENT), is_common)
    if fault:
        return find_changed_model(backend, block, at_a_fault=True) or fault
    stopped = Fault.BOUNDARY, Fault.NAN_DENSITY
    if is_burnt_in and counts[list(stopped)].any():
        return find_lost_region(backend, block, functools.partial(examples, *stopped))
    return None


def _outermost(block: Block) -> Any:
    return outermost(block.positions(), batch_axes=2)


def _improper(backend: Backend, run: Run) -> Problem | None:
    target = backend.model.traced if backend.uses_numpy else backend.target
    found = backend.get(
        runaway, run._replace(warm_up=None, evidence=None), target, backend.evaluator(run.chains)
    )
    if not found.any():
        return None
    return Problem(
        "improper",
        f"The chains run away in {describe.coordinates(backend.model.source.position, found)}: the "
        "density is flat or keeps rising that way, so it has no finite integral.",
        "Check that the density uses each parameter, that its sign is right, and that each has a "
        "proper prior. If the posterior really is that wide, rescale the parameters.",
    )


def _nan_proposal(backend: Backend, rows: Rows) -> Problem:
    return Problem(
        "nan_proposal",
        f"The proposal for {_culprits(rows, Fault.NAN_PROPOSAL)}, or its log_proposal, returned "
        f"NaN near {_first_point(backend, rows.states)}.",
        "Look for a root or a log of a negative number, or a scale that is not positive.",
    )


def _infinite_density(backend: Backend, rows: Rows) -> Problem:
    where = f"near {_first_point(backend, rows.states)}."
    if (proposals := rows.proposals()) is not None:
        where = f"at {_first_point(backend, proposals)}."
        where += backend.model.target.blame(take(proposals, 0).position)
    return Problem(
        "infinite_density",
        f"The log density is +inf {where}",
        "Look for a log of zero with the wrong sign, a division by zero, or a scale that can reach "
        "zero. To exclude a region, return -inf there.",
    )


def _nan_gradient(backend: Backend, run: Run, rows: Rows, is_common: bool) -> Problem | None:
    model = backend.model
    if (proposals := rows.proposals()) is None:
        if not is_common:
            return None
        names, where = (
            _culprits(rows, Fault.NAN_GRADIENT),
            f"near {_first_point(backend, rows.states)}",
        )
        culprits = entries.non_finite(model.target)
    else:
        states = backend.evaluate(run.chains, proposals.position, exact=True)
        # Overflow far out in the tails excludes no mass, and is only counted.
        floor = backend.get(_median_level, run.chains.states) - 2 * typical_drop(
            run.chains.dimension
        )
        matters = (states.log_density > floor) & ~np.isfinite(states.gradient).all(-1)
        if not matters.any():
            return None
        state = take(states, matters.argmax())
        names = describe.non_finite_gradient(state)
        where = f"at {describe.describe_point(model.target, state.position)}"
        culprits = model.culprits(state.position)
    return Problem(
        "nan_gradient",
        f"The gradient for {names} is NaN or infinite {where}, where the density is finite, so "
        f"the chains cannot go there.{culprits}",
        describe.NAN_GRADIENT_REMEDY,
    )


def _median_level(states: Point) -> Any:
    return namespace(states).median(states.log_density)


def _first_point(backend: Backend, states: Any) -> str:
    return describe.describe_point(backend.model.target, take(states.position, 0))


def _culprits(rows: Rows, fault: Fault) -> str:
    """The blocks that had a fault, or else all the parameters."""
    blocks = (getattr(rows.infos, "blocks", None) or {}).items()
    names = [f"block {n!r}" for n, own in blocks if np.any(getattr(own, "fault", 0) == fault)]
    return describe.listing(names or list(named_leaves(rows.states.position)))
