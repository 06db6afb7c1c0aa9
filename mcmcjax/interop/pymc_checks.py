"""PyMC's checks of a distribution's parameters, made entry by entry.

As PyMC writes them, one invalid entry makes every entry of a term impossible. The total is the same
either way, but each entry would depend on all of a discrete variable, which could then not be
summed out.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import constant_fold
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.math import All


def check_entry_by_entry(graph: Any) -> None:
    """Rewrite the checks of a `FunctionGraph` that depend on its discrete inputs."""
    discrete = {variable for variable in graph.inputs if np.dtype(variable.dtype).kind in "biu"}
    for node in graph.toposort() if discrete else ():
        if not (isinstance(node.op, CheckParameterValue) and node.op.can_be_replaced_by_ninf):
            continue
        term, *conditions = node.inputs
        if discrete.isdisjoint(ancestors(conditions)):
            continue
        for condition in (part for whole in conditions for part in _parts(whole)):
            term = pt.switch(_aligned(condition, term), term, -np.inf).astype(term.dtype)
        graph.replace(node.outputs[0], term, reason="check_entry_by_entry")


def _parts(condition: Any) -> Iterator[Any]:
    """The boolean arrays that a condition requires to be true in every entry."""
    op = condition.owner and condition.owner.op
    if isinstance(op, MakeVector | ScalarFromTensor) or (
        isinstance(op, All) and not condition.ndim
    ):
        for inner in condition.owner.inputs:
            yield from _parts(inner)
    else:
        yield pt.as_tensor(condition)


def _aligned(condition: Any, term: Any) -> Any:
    """The condition in a shape that broadcasts to the term's, with any event axes reduced."""
    shapes = constant_fold([condition.shape, term.shape], raise_not_constant=False)
    if all(isinstance(shape, np.ndarray) for shape in shapes):
        own, whole = (tuple(map(int, shape)) for shape in shapes)
        for kept in range(min(len(own), len(whole)), 0, -1):
            if all(a in (1, b) for a, b in zip(own[:kept], whole[-kept:], strict=True)):
                reduced = condition.all(axis=tuple(range(kept, len(own))))
                return pt.specify_shape(reduced, own[:kept])
    return condition.all()
