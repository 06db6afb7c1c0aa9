"""The incomplete beta and gamma functions agree with SciPy's, in both tails and in every slope."""

import jax
import numpy as np
import pytest
from scipy import special

from mcmcjax.interop.incomplete import logit_betainc, logit_gammainc

rng = np.random.default_rng(0)
A, B = np.exp(rng.uniform(-3, 7, (2, 600)))
A[::2], B[::3] = np.ceil(A[::2]), np.ceil(B[::3])  # whole shapes end the fractions early
X = rng.beta(A * np.exp(rng.normal(size=600)), B).clip(1e-9, 0.999)


@pytest.mark.parametrize(
    ("function", "lower", "upper", "arguments"),
    [
        (logit_betainc, special.betainc, special.betaincc, (A, B, X)),
        (logit_gammainc, special.gammainc, special.gammaincc, (A, X * (A + B))),
    ],
)
def test_values_and_slopes(function, lower, upper, arguments, x64):
    def exact(factors):
        scaled = factors[:, None] * arguments
        with np.errstate(all="ignore"):
            return np.log(lower(*scaled)) - np.log(upper(*scaled))

    def ours(factors):
        return function(*factors[:, None] * np.array(arguments))

    ones = np.ones(len(arguments))
    known = np.abs(exact(ones)) < 600
    assert known.mean() > 0.8 and np.isfinite(ours(ones)).all()
    np.testing.assert_allclose(ours(ones)[known], exact(ones)[known], rtol=1e-9, atol=1e-9)
    for slope, step in zip(jax.jacfwd(ours)(ones).T, 1e-6 * np.diag(ones), strict=True):
        difference = (exact(ones + step)[known] - exact(ones - step)[known]) / 2e-6
        np.testing.assert_allclose(slope[known], difference, rtol=1e-5, atol=1e-5)
