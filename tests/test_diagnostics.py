import numpy as np
import pytest
from arviz_stats.base import array_stats as arviz

from mcmcjax import diagnostics

AXES = {"chain_axis": 0, "draw_axis": 1}
SCORES = [diagnostics.rhat, diagnostics.ess_bulk, diagnostics.ess_tail, diagnostics.mcse]


def autoregressive(rho, chains=4, draws=500, shape=(3,), seed=0):
    x = np.random.default_rng(seed).standard_normal((chains, draws, *shape))
    for t in range(1, draws):
        x[:, t] = rho * x[:, t - 1] + np.sqrt(1 - rho**2) * x[:, t]
    return x


CASES = {
    "independent": autoregressive(0.0, shape=(2, 3)),
    "slow": autoregressive(0.97),
    "antithetic": autoregressive(-0.7),
    "odd length": autoregressive(0.5, draws=201),
    "short": autoregressive(0.5, chains=8, draws=11, shape=(50,)),
    "shifted": autoregressive(0.3) + np.arange(4)[:, None, None],
    "unequal spread": autoregressive(0.3) * np.arange(1, 5)[:, None, None],
    "heavy tails": autoregressive(0.5) / autoregressive(0.5, seed=1),
    "ties": np.round(2 * autoregressive(0.8)),
    "many batches": autoregressive(0.4, shape=(80,)),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_arviz(name):
    x = CASES[name]
    labels = np.arange(len(x)) // 2
    pairs = [
        (diagnostics.rhat(x), arviz.rhat(x, **AXES)),
        (diagnostics.nested_rhat(x, labels), arviz.rhat_nested(x, labels, **AXES)),
        (diagnostics.ess_bulk(x), arviz.ess(x, method="bulk", **AXES)),
        (diagnostics.ess_tail(x), arviz.ess(x, method="tail", prob=(0.05, 0.95), **AXES)),
        (diagnostics.mcse(x), arviz.mcse(x, method="mean", **AXES)),
    ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_autocorrelation_and_ebfmi_agree_with_arviz():
    x = CASES["slow"][..., 0]
    np.testing.assert_allclose(diagnostics.autocorrelation(x), arviz.autocorr(x), atol=1e-10)
    np.testing.assert_allclose(diagnostics.ebfmi(x), arviz._bfmi(x))


@pytest.mark.parametrize("fault", ["one frozen", "all frozen", "constant", "nan", "inf"])
@pytest.mark.parametrize("chains", [4, 1000])
def test_a_bad_chain_never_scores_well(fault, chains):
    x = autoregressive(0.0, chains=chains, draws=100, shape=())
    if fault == "one frozen":
        x[0] = 0.6
    elif fault == "all frozen":
        x[:] = x[:, :1]
    elif fault == "constant":
        x[:] = 0.1
    else:
        x[0, 3] = float(fault)
    assert not diagnostics.rhat(x) < 1.1
    assert not diagnostics.nested_rhat(x, 2) < 1.1
    assert all(np.isnan(score(x)) for score in SCORES[1:])


def test_nested_rhat_works_with_one_draw_a_chain():
    x = autoregressive(0.0, chains=4096, draws=1, shape=())
    remembers_its_start = x + 0.5 * np.repeat(np.linspace(-1, 1, 8), 512)[:, None]
    assert diagnostics.nested_rhat(x, 8) < 1.01 < diagnostics.nested_rhat(remembers_its_start, 8)


def test_a_rare_event_is_not_taken_for_a_frozen_chain():
    x = np.random.default_rng(0).random((16, 200)) < 0.005
    assert not x.any(1).all()
    assert diagnostics.rhat(x) < 1.01
    assert diagnostics.ess_tail(x) > 1000


@pytest.mark.parametrize("score", SCORES)
def test_scores_do_not_depend_on_units_or_containers(score):
    x = CASES["slow"]
    unit = 1e-20 if score is diagnostics.mcse else 1.0
    np.testing.assert_allclose(score({"a": (1e-20 * x).tolist()})["a"], unit * score(x), rtol=1e-4)


def test_a_vector_is_refused():
    with pytest.raises(ValueError, match="chain, draw"):
        diagnostics.rhat(np.zeros(100))
