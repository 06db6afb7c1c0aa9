"""The survey of a run without gradients, in the space of the map that its kernel has fitted.

There a skewed or curved target is near a normal, so the survey has no cause to climb, which would
take more evaluations than all the draws.
"""

import numpy as np

from mcmcjax.api.backend import Backend
from mcmcjax.api.survey.survey import Survey
from mcmcjax.core.preconditioner import Dense
from mcmcjax.core.transform import Composed
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block


def survey_through_map(
    survey: Survey, backend: Backend, chains: Chains, block: Block, depth: int
) -> Survey:
    """`survey.after`. If it has a sketch, that lies in the space of its `transform`."""
    kernel, states = chains.kernel, block.rows.states
    z, log_jacobian = kernel.transform.pull(states.x)
    states = states.replace(x=z, log_density=states.log_density + log_jacobian)
    whitened = kernel.with_arrays(covariance=Dense(np.eye(chains.dimension)))
    found = _through(survey, Composed((kernel.transform,))).after(
        backend,
        chains._replace(kernel=whitened),
        block._replace(rows=block.rows._replace(states=states)),
        depth,
    )
    return found if found.sketch else _through(found, Composed())._replace(transform=None)


def _through(survey: Survey, transform: Composed) -> Survey:
    moved = survey.through(transform)
    assert moved.seen is not None
    return moved._replace(depth=survey.depth, unread=min(survey.unread, len(moved.seen.x)))
