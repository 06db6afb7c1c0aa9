"""Optimal scaling: published figures, exact or limiting ones, and ours, side by side.

    python -m benchmarks.limits                            # the six published experiments
    python -m benchmarks.limits --parts table products laws coverage blackjax

A row agrees if ours is within 3.5 standard errors of the theory, unless its part says otherwise.
Pictures are written beside --output.
"""

import functools
import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import stdtrit

import mcmcjax as mj
from benchmarks.results import Results, markdown, option_parser
from mcmcjax.scaling import Product, autocorrelation, curve, study, swaps, theory
from mcmcjax.scaling.result import rounded, with_margin
from mcmcjax.scaling.theory import gaussian
from mcmcjax.targets import CorrelatedGaussian, Gaussian, NarrowGaussian, Quartic

ERRORS = 3.5
HMC = mj.HMC(trajectory_length=math.pi / 2)
HMC4 = HMC.replace(order=4)
SWEEP_TARGETS = Gaussian(1), Gaussian(5), Gaussian(20), Gaussian(100), Quartic(100)
SWEEP_WALKS, SWEEP_STEPS, SWEEP_SIZES = 4000, 300, 44


class Row(NamedTuple):
    figure: str
    published: float | None
    theory: float | None
    ours: float
    error: float
    agrees: bool


def row(figure, published, expected, ours, error, tolerance=None):
    tolerance = ERRORS * error if tolerance is None else tolerance
    agrees = bool(abs(ours - expected) <= tolerance)
    return Row(figure, published, float(expected), float(ours), float(error), agrees)


def sweep_step_sizes(target):
    ells = np.linspace(0.15, 6.6, SWEEP_SIZES) / theory.fisher_information(target) ** 0.5
    return ells / target.dimension**0.5


def sweep(target, seed):
    effort = {"chains": SWEEP_WALKS, "steps": SWEEP_STEPS, "seed": seed}
    return curve(mj.RandomWalk(), target, step_sizes=sweep_step_sizes(target), **effort)


def speed_curve(seed, folder):
    """1. The random walk's speed against its acceptance.

    The quartic has no exact curve. It must be as near the limit as the Gaussian is at d = 20.
    """
    curves = [sweep(target, seed) for target in SWEEP_TARGETS]
    names = [f"{type(target).__name__}, d = {target.dimension}" for target in SWEEP_TARGETS]
    mj.plot.efficiency(curves, labels=names, path=folder / "random_walk.png")
    limit = np.array([theory.random_walk().optimal_acceptance, theory.random_walk().optimal_speed])
    peaks = 0.438, 0.286, 0.250, 0.245, 0.239
    for name, target, measured, peak in zip(names, SWEEP_TARGETS, curves, peaks, strict=True):
        expected, slack = exact_peak(target.dimension), np.zeros(2)
        if isinstance(target, Quartic):
            expected, slack = limit, np.abs(exact_peak(20) - limit)
        rate, steps = measured.optimum.acceptance, measured.optimum.steps_per_draw
        speed = 4 * target.variance.sum() * theory.fisher_information(target) / steps.value
        errors = np.array([rate.error, speed * steps.error / steps.value])
        figures = f"{name}: best acceptance", f"{name}: best speed × I"
        ours, tolerances = (rate.value, speed), ERRORS * errors + slack
        yield from map(row, figures, (peak, None), expected, ours, errors, tolerances)


def exact_peak(dimension):
    """The best acceptance and speed of the random walk on a Gaussian."""
    best = gaussian.optimum(gaussian.random_walk, dimension)
    return np.array([best.acceptance, dimension * best.squared_jump])


def diffusion(seed, folder):
    """2. The autocorrelation at d = 500. It agrees if it stays as close as was published."""
    limit, d = theory.random_walk(), 500
    rates = 0.9, 0.234, 0.05
    walks = [
        autocorrelation(mj.RandomWalk(size), Gaussian(d), steps=3000, chains=400, seed=seed)
        for size in limit.step_size(limit.ell(rates), d)
    ]
    mj.plot.autocorrelation(walks, path=folder / "diffusion.png")
    for rate, walk in zip(rates, walks, strict=True):
        gaps = np.abs(walk.correlation - walk.predicted)
        error = walk.error[gaps.argmax()]
        figure = f"accepting {rate:.1%}: largest gap to exp(−ht/2)"
        yield row(figure, 0.009, 0, gaps.max(), error, 0.009 + error)


def worth(seed, folder):
    """3. Independent draws in 10,000 steps, from the spread of the walks' means.

    No exact figure is known. A row agrees with the published one, which has an error like ours
    and two digits.
    """
    limit, d = theory.random_walk(), 36
    target = CorrelatedGaussian(d, smallest=0.01, largest=3)
    rates = [0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5, 0.4, 0.336, 0.28, 0.234, 0.2, 0.15, 0.1, 0.05]
    measured = curve(
        mj.RandomWalk(covariance=target.covariance),
        target,
        step_sizes=exact_ell(np.array(rates), d) / d**0.5,
        efficiency="means",
        chains=2000,
        steps=50_000,
        seed=seed,
    )
    for rate, published, rounding in (0.234, 90, 0.5), (0.336, 86, 0.5), (0.9, 4.0, 0.05):
        i = rates.index(rate)
        ours, error = 1e4 * measured.efficiency[i], 1e4 * measured.efficiency_error[i]
        figure, tolerance = f"accepting {rate:.1%}: draws", ERRORS * 2**0.5 * error + rounding
        compared = row(figure, published, published, ours, error, tolerance)
        yield compared._replace(theory=1e4 * limit.draws_per_step(limit.ell(rate), d))


def langevin(seed, folder):
    """4. MALA at d = 10,000."""
    limit, d, ells = theory.mala(), 10_000, np.linspace(0.5, 2.3, 10)
    sizes = limit.step_size(ells, d)
    measured = curve(mj.MALA(), Gaussian(d), step_sizes=sizes, chains=128, steps=512, seed=seed)
    exact, best = gaussian.mala(sizes, d), measured.optimum.acceptance
    gaps = np.abs(measured.acceptance - limit.acceptance(ells))
    exact_gap = np.abs(exact.acceptance - limit.acceptance(ells)).max()
    error = measured.acceptance_error[gaps.argmax()]
    yield row("acceptance: largest gap to the limit", 0.006, exact_gap, gaps.max(), error)
    for i, published in (0, 1.003), (-1, 1.07):
        speeds = exact.efficiency[i], measured.efficiency[i], measured.efficiency_error[i]
        ratios = np.array(speeds) * limit.steps_per_draw(ells[i], d)
        yield row(f"speed over the limit's at ℓ = {ells[i]}", published, *ratios)
    expected = gaussian.optimum(gaussian.mala, d).acceptance
    yield row("best acceptance", 0.565, expected, best.value, best.error)


def self_tuning(seed, folder):
    """5. One walk that tunes itself. Its error is the spread of 32 such walks."""
    d, steps, goal = 100, 40_000, 0.234
    target = Gaussian(d)

    def walk(key, start):
        def step(carry, k):
            state, ell = carry
            state, info = mj.RandomWalk(ell / d**0.5).step(
                jax.random.fold_in(key, k), target, state
            )
            ell *= jnp.exp(k**-0.6 * (info.acceptance_rate - goal))
            return (state, ell), (info.accepted, ell)

        first = mj.RandomWalk().init(target, start), jnp.float32(0.1)
        _, history = jax.lax.scan(step, first, jnp.arange(1, steps + 1))
        return [values[steps // 2 :].mean() for values in history]

    keys = jax.random.split(jax.random.key(seed), 33)
    rates, ells = map(np.asarray, jax.jit(jax.vmap(walk))(keys[1:], target.sample(keys[0], 32)))
    yield row("acceptance, second half", 0.234, goal, rates[0], rates.std(ddof=1))
    yield row("mean ℓ, second half", 2.37, exact_ell(goal, d), ells[0], ells.std(ddof=1))


def smets_wouters(seed, folder):
    """6. A step of 0.3 posterior sd at d = 36. They saw 35% on a posterior that is not normal."""
    d, size = 36, 0.3
    measured = curve(
        mj.RandomWalk(), Gaussian(d), step_sizes=size, chains=4000, steps=300, seed=seed
    )
    expected = gaussian.random_walk(size, d).acceptance
    yield row("acceptance", 0.35, expected, measured.acceptance[0], measured.acceptance_error[0])


def exact_ell(acceptance, dimension):
    """The ℓ at which the random walk on a Gaussian has this acceptance."""
    return -2 * stdtrit(dimension, acceptance / 2)


def finite_dimensions(seed, folder):
    """The default study. Acceptance agrees within 0.015 (HMC: 0.03), an exponent within 0.02."""
    cases = (
        (mj.RandomWalk(), gaussian.random_walk, 0.015),
        (mj.MALA(), gaussian.mala, 0.015),
        (HMC, gaussian.hmc, 0.03),
    )
    for kernel, exact_curve, tolerance in cases:
        found = study(kernel, seed=seed)
        exact = [gaussian.optimum(exact_curve, d) for d in found.dims]
        for d, best, *ours in zip(
            found.dims,
            exact,
            found.optimal_acceptance,
            found.errors["optimal_acceptance"],
            strict=True,
        ):
            figure = f"{found.kernel}, d = {d:,}: best acceptance"
            yield row(figure, None, best.acceptance, *ours, tolerance)
        slope = -np.polyfit(np.log(found.dims), np.log([best.efficiency for best in exact]), 1)[0]
        ours = found.exponent, found.errors["exponent"]
        yield row(f"{found.kernel}: exponent", None, slope, *ours, tolerance=0.02)


def products(seed, folder):
    """Acceptance at the limit's best step, at d = 4,096. A further 0.01 is allowed for finite d."""
    d = 4096
    densities = {"quartic": lambda x: -(x**4) / 4, "logistic": jax.scipy.stats.logistic.logpdf}
    for name, log_f in densities.items():
        product = Product(log_f)
        for kernel in mj.RandomWalk(), mj.MALA(), HMC:
            limit = theory.limit_of(kernel, product)
            size = limit.step_size(limit.optimal_ell, d)
            found = curve(kernel, product(d), step_sizes=size, chains=256, steps=128, seed=seed)
            ours, error = found.acceptance[0], found.acceptance_error[0]
            figure, expected = f"{found.kernel}, {name}: acceptance", limit.optimal_acceptance
            yield row(figure, None, expected, ours, error, ERRORS * error + 0.01)


def cube_exponent(low, high):
    """The exact exponent of the walk's cost on (−1, 1)^d between two dimensions. It tends to 2."""

    def best_jump(d):
        size = np.linspace(0, 12, 4000) / d
        stays = 1 - size / math.sqrt(2 * math.pi)
        return np.max(size**2 * (1 - size * math.sqrt(2 / math.pi)) * stays ** (d - 1))

    return math.log(best_jump(low) / best_jump(high), high / low)


def other_laws(seed, folder):
    """Limits that finite d nears slowly. Acceptance agrees within 0.03, an exponent within 0.05."""
    cube = Product(lambda x: jnp.where(abs(x) < 1, 0.0, -jnp.inf))
    narrow = {c: functools.partial(NarrowGaussian, narrowness=c) for c in (1, 10)}
    barker, fourth = theory.barker(), theory.hmc(order=4)
    walk, small, large = mj.RandomWalk(), (64, 256), (4096, 16384)
    laws = {
        "Barker": (mj.Barker(), Gaussian, large, barker.optimal_acceptance, barker.exponent),
        "HMC of order 4": (HMC4, Gaussian, large, fourth.optimal_acceptance, fourth.exponent),
        "RandomWalk, cube": (walk, cube, small, math.exp(-2), cube_exponent(*small)),
        "RandomWalk, one narrow coordinate, c = 1": (walk, narrow[1], small, 0.2056, 1),
        "RandomWalk, one narrow coordinate, c = 10": (walk, narrow[10], small, 0.1150, 1),
    }
    for name, (kernel, family, dims, rate, exponent) in laws.items():
        found = study(kernel, family, dims, seed=seed)
        ours = found.optimal_acceptance[-1], found.errors["optimal_acceptance"][-1]
        yield row(f"{name}, d = {dims[-1]:,}: best acceptance", None, rate, *ours, tolerance=0.03)
        ours = found.exponent, found.errors["exponent"]
        yield row(f"{name}: exponent", None, exponent, *ours, tolerance=0.05)

    found = swaps(Quartic, 256, pairs=2**15, seed=seed)
    for name, limit, best in (
        ("squared jump", theory.swaps(), found.best_by_jump),
        ("round trips", theory.round_trips(), found.best_by_round_trips),
    ):
        figure = f"Swaps by {name}, quartic, d = 256: best acceptance"
        yield row(figure, None, limit.optimal_acceptance, best.value, best.error)


def coverage(seed, folder):
    """The share of 200 studies whose 95% interval holds the random walk's exact optimum."""
    dims, repeats = (1, 16, 256), 200
    exact = [gaussian.optimum(gaussian.random_walk, d) for d in dims]
    costs = [1 / best.efficiency for best in exact]
    truths = {
        "optimal_acceptance": [best.acceptance for best in exact],
        "optimal_step_size": [best.step_size for best in exact],
        "steps_per_draw": costs,
        "exponent": np.polyfit(np.log(dims), np.log(costs), 1)[0],
    }
    studies = [study(mj.RandomWalk(), dims=dims, seed=seed * repeats + i) for i in range(repeats)]
    for name, truth in truths.items():
        yield covered(name, studies, name, truth)


def covered(figure, studies, name, truth):
    """The share of the studies' 95% intervals that hold the truth."""
    low, high = np.moveaxis([found.intervals[name] for found in studies], -1, 0)
    holds = (low <= truth) & (truth <= high)
    return row(figure, None, 0.95, holds.mean(), (0.95 * 0.05 / holds.size) ** 0.5)


def against_blackjax(seed, folder):
    """Experiment 1 from cold, in both libraries. It agrees if ours is three times as fast."""
    jax.clear_caches()
    theirs, their_rates = timed(lambda: [blackjax_sweep(t, seed)[0] for t in SWEEP_TARGETS])
    ours, curves = timed(lambda: [sweep(target, seed) for target in SWEEP_TARGETS])
    gaps = np.abs(np.array(their_rates) - [measured.acceptance for measured in curves])
    error = 2**0.5 * max(measured.acceptance_error.max() for measured in curves)
    yield row("acceptance: largest gap between the two", None, 0, gaps.max(), error)
    figure = f"BlackJAX's {theirs:.1f} s over our {ours:.1f} s"
    yield Row(figure, None, None, theirs / ours, 0, theirs >= 3 * ours)


def blackjax_sweep(target, seed):
    """Mean acceptance and squared jump at each step size. They share their keys, as ours do."""
    import blackjax

    def walk(step_size, key, start):
        kernel = blackjax.additive_step_random_walk.normal_random_walk(target, step_size)

        def step(carry, key):
            state, totals = carry
            moved, info = kernel.step(key, state)
            jump = ((moved.position - state.position) ** 2).sum()
            return (moved, (totals[0] + info.acceptance_rate, totals[1] + jump)), None

        keys = jax.random.split(key, SWEEP_STEPS)
        return jax.lax.scan(step, (kernel.init(start), (0.0, 0.0)), keys)[0][1]

    keys = jax.random.split(jax.random.key(seed), SWEEP_WALKS + 1)
    walks = jax.jit(jax.vmap(jax.vmap(walk, (None, 0, 0)), (0, None, None)))
    totals = walks(sweep_step_sizes(target), keys[1:], target.sample(keys[0], SWEEP_WALKS))
    return np.mean(totals, axis=-1) / SWEEP_STEPS


def timed(work):
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


EXPERIMENTS = speed_curve, diffusion, worth, langevin, self_tuning, smets_wouters
PUBLISHED = {str(number): part for number, part in enumerate(EXPERIMENTS, start=1)}
PARTS = PUBLISHED | {
    "table": finite_dimensions,
    "products": products,
    "laws": other_laws,
    "coverage": coverage,
    "blackjax": against_blackjax,
}


def report(runs):
    lines = []
    for run in runs:
        for figure, published, expected, ours, error, agrees in run["rows"]:
            cells = [None if value is None else rounded(value) for value in (published, expected)]
            verdict = "yes" if agrees else "NO"
            lines.append([run["part"], figure, *cells, with_margin(ours, error), verdict])
    headings = ["Part", "Figure", "Published", "Exact or limit", "Ours ± s.e.", "Agrees"]
    seconds = ", ".join(f"{run['part']}: {run['seconds']:.0f} s" for run in runs)
    return f"{markdown(headings, lines)}\n\n{seconds}"


def main(description=__doc__, name="limits", parts=PARTS, usual=PUBLISHED):
    parser = option_parser(description, name, parts=(parts, usual))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    results, folder = Results(options.output), options.output.parent
    folder.mkdir(parents=True, exist_ok=True)
    for part in [] if options.report else options.parts:
        seconds, rows = timed(functools.partial(list, parts[part](options.seed, folder)))
        outcome = "agrees" if all(each.agrees for each in rows) else "disagrees"
        results.add({"part": part}, {"outcome": outcome, "seconds": seconds, "rows": rows})
    runs = [run for name in options.parts for run in results.where(part=name)]
    print(report(runs))
    if any(run["outcome"] != "agrees" for run in runs):
        raise SystemExit("Some figures disagree.")


if __name__ == "__main__":
    main()
