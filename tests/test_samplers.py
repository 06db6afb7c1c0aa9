"""The slice samplers, Crank–Nicolson, persistent momentum, and kernels that take turns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, assert_resumes, standard_normal

import mcmcjax as mj
from mcmcjax.kernels import choice, hmc, shrinkage
from mcmcjax.testing import check_invariance

SHEAR = np.array([[1.0, 0.0, 0.0], [0.5, 1.0, 0.0], [-0.6, 0.4, 0.7]])
COVARIANCE = [[1.0, 0.3, -0.2], [0.3, 1.5, 0.1], [-0.2, 0.1, 0.8]]
REFERENCE = {"mean": [0.3, -0.2, 0.1], "covariance": COVARIANCE}


class ShearedBanana(mj.targets.Banana):
    """Correlated, and not normal."""

    def terms(self, x):
        return super().terms(np.linalg.inv(SHEAR) @ x)

    def draw(self, generator, shape):
        return super().draw(generator, shape) @ SHEAR.T


TARGET = ShearedBanana(3, curvature=0.5)
KERNELS = {
    "slice": lambda: mj.Slice(),
    "elliptical_slice": lambda: mj.EllipticalSlice(),
    "crank_nicolson": lambda: mj.CrankNicolson(),
    "persistence": lambda: mj.HMC(num_steps=2, persistence=0.8),
    "cycle": lambda: mj.Cycle([mj.RandomWalk(), mj.MALA()]),
    "choice": lambda: mj.Choice([mj.RandomWalk(), mj.HMC()], weights=[1, 2]),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(kernel):
    check_invariance(kernel, TARGET, chains=4000, steps=20)


@pytest.mark.parametrize(
    "kernel",
    [
        mj.Slice(covariance=COVARIANCE),
        mj.EllipticalSlice(step_size=4.0, degrees_of_freedom=4, **REFERENCE),
        mj.CrankNicolson(**REFERENCE),
        mj.HMC(step_size=0.7, num_steps=1, persistence=0.9),
        slow(
            mj.Choice(
                [mj.Cycle([mj.RandomWalk(), mj.MALA(step_size=0.7)]), mj.RandomWalk()], [3, 1]
            )
        ),
        slow(mj.EllipticalSlice()),
        slow(mj.CrankNicolson(step_size=1, degrees_of_freedom=2)),
        slow(mj.HalvingHMC(step_size=0.9, num_steps=2, persistence=0.8)),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_invariance(kernel):
    check(kernel)


class LopsidedBracket(mj.Slice):
    def move(self, noise, target, state):
        with pytest.MonkeyPatch.context() as patch:
            placed = shrinkage.Bracket.placed
            patch.setattr(shrinkage.Bracket, "placed", lambda width, u: placed(width, u**2))
            return super().move(noise, target, state)


class _Unweighted:
    def ellipse(self, noise, x):
        whole, log_uniform = super().ellipse(noise, x)
        return whole._replace(variance=np.inf), log_uniform


class PriorTwiceSlice(_Unweighted, mj.EllipticalSlice):
    pass


class PriorTwiceWalk(_Unweighted, mj.CrankNicolson):
    pass


class NeverReversed(mj.HMC):
    def move(self, noise, target, state):
        moved, info = super().move(noise, target, state)
        momentum = jnp.where(info.accepted, moved.momentum, -moved.momentum)
        return hmc.MovingPoint.at(moved, momentum, moved.refreshment), info


class ChoiceByPosition(mj.Choice):
    def step(self, key, target, state):
        chosen = (state.position[0] > 0).astype(jnp.int32)
        return choice.Choice.step(self.with_arrays(chosen=chosen), key, target, state)


@pytest.mark.parametrize(
    "kernel",
    [
        slow(LopsidedBracket(step_size=1.0)),
        slow(PriorTwiceSlice(**REFERENCE)),
        slow(PriorTwiceWalk(**REFERENCE)),
        slow(NeverReversed(step_size=0.9, num_steps=1, persistence=0.9)),
        slow(mj.Cycle([mj.RandomWalk(), PriorTwiceWalk()])),
        slow(ChoiceByPosition([mj.RandomWalk(step_size=0.2), mj.RandomWalk()])),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_a_kernel_broken_on_purpose_fails(kernel):
    with pytest.raises(AssertionError, match="does not leave the target invariant"):
        check(kernel)


MEAN, SD = np.array([30.0, -2.0, 0.0]), np.array([10.0, 0.01, 1.0])


def far_and_stretched(x):
    return TARGET((x - MEAN) / SD)


def assert_far_and_stretched(draws):
    x = (draws - MEAN) / SD @ np.linalg.inv(SHEAR).T
    x[..., 1] -= 0.5 * (x[..., 0] ** 2 - 1)
    assert_normal(x)


@pytest.mark.parametrize("name", [slow(name) for name in KERNELS])
def test_a_stopped_run_resumes_and_its_kernel_runs_under_jit(name, tmp_path, monkeypatch):
    def sample(**options):
        return mj.sample(far_and_stretched, np.zeros(3), kernel=KERNELS[name](), seed=1, **options)

    whole = sample()
    assert_far_and_stretched(whole.draws)
    assert_resumes(sample, whole, tmp_path, monkeypatch)

    with jax.enable_x64(True):
        run = jax.jit(lambda key, *fit: mj.run(key, fit[0], far_and_stretched, fit[1], 2000)[1])
        assert_far_and_stretched(np.asarray(run(jax.random.key(0), whole.kernel, whole.states)))


@pytest.mark.slow
def test_each_is_a_block_of_gibbs():
    def chain(p):
        x = jnp.stack([p[name] for name in KERNELS])
        return standard_normal(x[0]) + standard_normal((x[1:] - 0.6 * x[:-1]) / 0.8)

    blocks = {name: build() for name, build in KERNELS.items()}
    fit = mj.sample(chain, dict.fromkeys(KERNELS, np.zeros(2)), kernel=mj.Gibbs(blocks), seed=1)
    x = np.stack([fit.draws[name] for name in KERNELS], -1)
    assert_normal(x)
    assert_mean(x[..., 1:] * x[..., :-1], 0.6)


@pytest.mark.slow
def test_a_choice_follows_its_weights_and_tunes_each_kernel_apart():
    walks = [mj.RandomWalk(target_acceptance=0.2), mj.RandomWalk(target_acceptance=0.7)]
    fit = mj.sample(standard_normal, [0, 0], kernel=mj.Choice(walks, [1, 3]), seed=1)
    chosen = fit.stats["chosen"][0]
    assert abs(chosen.mean() - 0.75) < 5 * (0.75 * 0.25 / len(chosen)) ** 0.5
    for index, aim in enumerate([0.2, 0.7]):
        assert abs(fit.stats["acceptance_rate"][:, chosen == index].mean() - aim) < 0.05
    assert fit.kernel[0].step_size > 3 * fit.kernel[1].step_size


@pytest.mark.slow
def test_persistence_carries_a_chain_further():
    def distance(persistence):
        kernel, key = (
            mj.HMC(step_size=0.05, num_steps=1, persistence=persistence),
            jax.random.key(0),
        )
        _, states = mj.warmup(key, kernel, lambda x: 0 * x.sum(), np.zeros((2000, 1)), 0)
        return mj.run(key, kernel, lambda x: 0 * x.sum(), states, 20)[0].position

    # On a flat density, the distance is a sum of momenta with the correlations of an AR(1).
    lags = abs(np.subtract.outer(np.arange(20), np.arange(20)))
    assert_normal(distance(0.9).reshape(4, -1), sd=0.05 * (0.9**lags).sum() ** 0.5)


def series(x):
    """A prior with variances 1/k², and data on four averages of the function that it stands for."""
    k = np.arange(1, len(x) + 1)
    averages = np.sin(np.pi * np.outer([0.2, 0.4, 0.6, 0.8], k)) / k @ x
    return standard_normal(k * x) + standard_normal((averages - 0.5) / 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("mean", [0, None])
@pytest.mark.filterwarnings("ignore::mcmcjax.SamplingWarning")
def test_crank_nicolson_keeps_its_step_on_a_finer_grid(mean):
    def tuned_step(size):
        kernel = mj.CrankNicolson(mean=mean, covariance=np.arange(1.0, size + 1) ** -2)
        fit = mj.sample(series, np.zeros(size), kernel=kernel, draws=10, seed=1)
        return fit.kernel.step_size

    # A random walk's would fall five times.
    assert 0.8 < tuned_step(1250) / tuned_step(50) < 1.25


def test_a_reference_that_is_the_target_rejects_nothing():
    def log_density(p):
        return standard_normal((p["b"] - 3) / 2) + standard_normal(p["a"] + 1)

    kernel = mj.CrankNicolson(mean={"b": [3, 3], "a": -1}, covariance={"b": [4, 4], "a": 1})
    state = kernel.init(log_density, {"a": 0, "b": [1, 2]})
    _, info = jax.jit(lambda key: kernel.step(key, log_density, state))(jax.random.key(0))
    assert info.acceptance_rate > 0.9999


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: mj.CrankNicolson(step_size=1.5), ValueError, "at most 1"),
        (lambda: mj.EllipticalSlice(mean=[0, np.nan]), ValueError, "mean must be finite"),
        (lambda: mj.EllipticalSlice(mean=[0, 0]).completed(3), ValueError, "2 coordinates"),
        (lambda: mj.HMC(persistence=1), ValueError, "persistence"),
        (lambda: mj.HMC(persistence=-0.1), ValueError, "persistence"),
        (lambda: mj.Cycle([]), TypeError, "list of kernels"),
        (lambda: mj.Cycle([mj.HMC]), TypeError, "instance"),
        (lambda: mj.Cycle([mj.Tempering()]), TypeError, r"kernel=mj.Cycle"),
        (lambda: mj.Choice([mj.HMC(), mj.MALA()], [1]), ValueError, "weights"),
        (lambda: mj.Choice([mj.HMC(), mj.MALA()], [1, -1]), ValueError, "weights"),
    ],
)
def test_a_bad_setting_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
