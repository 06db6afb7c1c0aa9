"""PyMC's cumulative probabilities, rewritten to stay accurate far out in either tail.

PyMC derives log(1 − F) and log(F(upper) − F(lower)) from log F, so a truncated or censored density
has no digits left once F rounds to one.
"""

from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from mcmcjax.interop.incomplete import logit_betainc, logit_gammainc


class LogOdds(ps.ScalarOp):
    """log(F / (1 − F)), for a JAX function that computes it."""

    function: Any

    def output_types(self, types: Any) -> list[Any]:
        return [ps.float64]

    def c_code(self, *_: Any) -> str:
        raise MethodNotDefined("c_code")

    def impl(self, *inputs: float) -> float:
        with jax.enable_x64(True), jax.core.eval_context():
            return float(self.function(*inputs))


class _BetaLogOdds(LogOdds):
    nin, function = 3, staticmethod(logit_betainc)


class _GammaLogOdds(LogOdds):
    nin, function = 2, staticmethod(logit_gammainc)


_beta_log_odds: Any = Elemwise(_BetaLogOdds())
_gamma_log_odds: Any = Elemwise(_GammaLogOdds())
_LOG_ODDS: dict[type, Any] = {
    ps.BetaInc: _beta_log_odds,
    ps.GammaInc: _gamma_log_odds,
    ps.GammaIncC: lambda a, x: -_gamma_log_odds(a, x),
}


@node_rewriter([pt.log])
def _log_of_tail(_: Any, node: Any) -> list[Any] | None:
    (tail,) = node.inputs
    if (log_odds := _LOG_ODDS.get(_operation(tail))) is None:
        return None
    return _like(node, -pt.softplus(-log_odds(*tail.owner.inputs)))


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


def without_false_poles(variable: Any, term: Any) -> Any:
    """A truncated variable's log density, with NaN where its normaliser has rounded to zero.

    That happens at wild proposals, where +inf would stop the run and NaN is only rejected.
    """
    parts = [part.owner.op for part in (variable, *variable.owner.inputs) if part.owner]
    if not any(isinstance(op, (pm.Truncated, pm.TruncatedNormal)) for op in parts):
        return term
    term = pt.as_tensor(term, allow_xtensor_conversion=True)
    return pt.switch(pt.isposinf(term), np.nan, term)


def _operation(variable: Any) -> Any:
    op = variable.owner and variable.owner.op
    return type(op.scalar_op if isinstance(op, Elemwise) else op)


def _is_tail(variable: Any) -> bool:
    """Whether a log probability has a form whose complement can be written without rounding."""
    operation = _operation(variable)
    if operation is ps.Switch:
        return any(map(_is_tail, variable.owner.inputs[1:]))
    if operation in (CheckParameterValue, Alloc, DimShuffle):
        return _is_tail(variable.owner.inputs[0])
    if operation is ps.Neg:
        return _operation(variable.owner.inputs[0]) is ps.Softplus
    return operation in (ps.Log1mexp, ps.Log1p)


def _other_tail(variable: Any) -> Any:
    if not _is_tail(variable):
        return pt.log1mexp(variable.astype("floatX"))
    operation, (first, *rest) = _operation(variable), variable.owner.inputs
    if operation is ps.Switch:
        return pt.switch(first, *map(_other_tail, rest))
    if operation is ps.Neg:
        return -pt.softplus(-first.owner.inputs[0])
    if operation in (ps.Log1mexp, ps.Log1p):
        return pt.switch(first <= 0, _log_abs(first) if operation is ps.Log1p else first, np.nan)
    if operation is CheckParameterValue:
        return pt.switch(pt.all(rest), _other_tail(first), 0)
    return variable.owner.op(_other_tail(first), *rest)


def _log_abs(variable: Any) -> Any:
    """log |variable|, taken factor by factor, since a product may underflow."""
    operation, inputs = _operation(variable), variable.owner.inputs if variable.owner else []
    if operation is ps.Exp:
        return inputs[0]
    if operation in (ps.Mul, ps.Neg):
        return sum(map(_log_abs, inputs))
    if operation is ps.TrueDiv:
        return _log_abs(inputs[0]) - _log_abs(inputs[1])
    return pt.log(abs(variable.astype("floatX")))


def _like(node: Any, replacement: Any) -> list[Any]:
    return [replacement.astype(node.outputs[0].dtype)]
