"""PyMC's cumulative probabilities, rewritten to stay accurate far out in either tail.

PyMC writes log F for the beta and gamma families and derives log(1 − F) from it, so a truncated
or censored density has no digits left once F rounds to one.
"""

from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import Elemwise

from mcmcjax.interop import incomplete

_LOGARITHMS = {
    ps.BetaInc: (incomplete.log_betainc, incomplete.log_betaincc),
    ps.GammaInc: (incomplete.log_gammainc, incomplete.log_gammaincc),
    ps.GammaIncC: (incomplete.log_gammaincc, incomplete.log_gammainc),
}


class LogTail(Op):
    """The logarithm of one tail, as an elementwise JAX function, which knows the other tail."""

    __props__ = ("function", "other")

    def __init__(self, function: Any, other: Any) -> None:
        self.function, self.other = function, other

    def make_node(self, *inputs: Any) -> Any:
        return Apply(self, inputs, [pt.add(*inputs).astype("floatX").type()])

    def infer_shape(self, *arguments: Any) -> list[Any]:
        return [pt.broadcast_shape(*arguments[-1], arrays_are_shapes=True)]

    def do_constant_folding(self, *_: Any) -> bool:
        return False

    def perform(self, *_: Any) -> None:
        raise NotImplementedError("LogTail runs only in JAX.")


@node_rewriter([pt.log])
def _log_of_tail(_: Any, node: Any) -> list[Any] | None:
    (tail,) = node.inputs
    functions = _LOGARITHMS.get(_operation(tail))
    return functions and _like(node, LogTail(*functions)(*tail.owner.inputs))


@node_rewriter([pt.log1mexp])
def _one_sided(_: Any, node: Any) -> list[Any] | None:
    (log_cdf,) = node.inputs
    return _like(node, _other_tail(log_cdf)) if _is_tail(log_cdf) else None


@node_rewriter([pt.add])
def _two_sided(_: Any, node: Any) -> list[Any] | None:
    """log(F(upper) − F(lower)), from whichever tail is the smaller."""
    upper, last = node.inputs[0], node.inputs[-1]
    if len(node.inputs) != 2 or _operation(last) is not ps.Log1mexp or not _is_tail(upper):
        return None
    (gap,) = last.owner.inputs
    if _operation(gap) is not ps.Sub or gap.owner.inputs[1] is not upper:
        return None
    lower = gap.owner.inputs[0]
    is_high = lower > np.log(0.5)
    larger = pt.switch(is_high, _other_tail(lower), upper)
    smaller = pt.switch(is_high, _other_tail(upper), lower)
    return _like(node, larger + pt.log1mexp(smaller - larger))


def stabilise_tails(graph: Any) -> None:
    """Rewrite a `FunctionGraph` in place, before PyTensor's own rewrites blur these patterns."""
    for rewriter in (_log_of_tail, _one_sided, _two_sided):
        dfs_rewriter(rewriter, ignore_newtrees=True).rewrite(graph)


def _operation(variable: Any) -> Any:
    op = variable.owner and variable.owner.op
    return type(op.scalar_op if isinstance(op, Elemwise) else op)


def _is_tail(variable: Any) -> bool:
    if _operation(variable) is ps.Switch:
        return any(map(_is_tail, variable.owner.inputs[1:]))
    if issubclass(_operation(variable), CheckAndRaise):
        return _is_tail(variable.owner.inputs[0])
    return _operation(variable) is LogTail


def _other_tail(variable: Any) -> Any:
    if not _is_tail(variable):
        return pt.log1mexp(variable.astype("floatX"))
    op, (first, *rest) = variable.owner.op, variable.owner.inputs
    if isinstance(op, LogTail):
        return LogTail(op.other, op.function)(first, *rest)
    if isinstance(op, CheckAndRaise):
        return op(_other_tail(first), *rest)
    return pt.switch(first, *map(_other_tail, rest))


def _like(node: Any, replacement: Any) -> list[Any]:
    return [replacement.astype(node.outputs[0].dtype)]
