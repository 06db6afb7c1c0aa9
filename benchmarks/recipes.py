"""The slice samplers and SMC beside BlackJAX's, and Crank–Nicolson on ever finer grids.

    python -m benchmarks.recipes --parts slice elliptical smc grid modes [--scale 1]

Both sides run in float64, 16 chains under `vmap`, with compiling left out unless it says "cold".
"""

import functools
import time
import warnings

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc import resampling
from jax.scipy.stats import multivariate_normal, norm

import mcmcjax as mj
from benchmarks.ess import by_mcmcjax
from benchmarks.results import Results, option_parser

CHAINS, PARTICLES = 16, 16_384


def timed(function, *arguments):
    start = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - start


def logistic_data(points, dimension):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(points, dimension)) + rng.normal(size=(points, 1))
    return x, rng.random(points) < jax.nn.sigmoid(x @ rng.normal(0, 0.5, dimension))


def logistic(points=200, dimension=10):
    """The log likelihood, and the covariance of a normal prior with mean zero."""
    x, y = logistic_data(points, dimension)
    signed = np.where(y, 1, -1)[:, None] * x
    return lambda beta: jax.nn.log_sigmoid(signed @ beta).sum(), np.full(dimension, 4.0)


def process(points, likelihood):
    t, rng = np.linspace(0, 1, points), np.random.default_rng(0)
    r = 3**0.5 * abs(t[:, None] - t) / 0.3
    covariance = (1 + r) * np.exp(-r) + 1e-6 * np.eye(points)
    f = rng.multivariate_normal(np.zeros(points), covariance)
    if likelihood == "normal":
        y = rng.normal(f, 0.5)
        return lambda f: norm.logpdf(y, f, 0.5).sum(), covariance
    signs = np.where(rng.random(points) < jax.nn.sigmoid(2 * f), 2, -2)
    return lambda f: jax.nn.log_sigmoid(signs * f).sum(), covariance


def with_prior(log_likelihood, covariance):
    if covariance.ndim == 1:
        return lambda x: log_likelihood(x) - (x**2 / covariance).sum() / 2
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    return lambda x: log_likelihood(x) - ((whitening @ x) ** 2).sum() / 2


LATENT = {
    "logistic": logistic,
    "gp_regression": lambda: process(50, "normal"),
    "gp_classification": lambda: process(100, "logistic"),
}
PLAIN = {
    "normal": lambda: (mj.targets.Gaussian(10), 10),
    "banana": lambda: (mj.targets.Banana(5, curvature=0.5), 5),
    "logistic": lambda: (with_prior(*logistic()), 10),
}


def ours(kernel, log_density, dimension, draws, seed):
    """ESS a second of `mj.run`, and of `sample` with its checks. Also where the chains ended."""
    options = {"kernel": kernel, "chains": CHAINS, "seed": seed}
    mj.sample(log_density, np.zeros(dimension), draws=1, **options)
    fit = mj.sample(log_density, np.zeros(dimension), draws=draws, **options)
    ess, cost = by_mcmcjax({"x": fit.draws}), fit.cost
    run = jax.jit(lambda key, *tuned: mj.run(key, tuned[0], log_density, tuned[1], draws)[1])
    arguments = jax.random.key(seed), fit.kernel, fit.states
    positions, seconds = timed(run.lower(*arguments).compile(), *arguments)
    rates = {
        "run": by_mcmcjax({"x": np.asarray(positions)}) / seconds,
        "sample": ess / cost.sampling_seconds,
        "with_warmup": ess / (cost.sampling_seconds + cost.warmup_seconds),
    }
    return rates, fit.draws[:, -1]


def theirs(algorithm, starts, draws, seed):
    """ESS a second of a BlackJAX algorithm, from chains that are in equilibrium already."""

    def chain(key, position):
        def step(state, key):
            state, _ = algorithm.step(key, state)
            return state, state.position

        return jax.lax.scan(step, algorithm.init(position), jax.random.split(key, draws))[1]

    arguments = jax.random.split(jax.random.key(seed), CHAINS), starts
    positions, seconds = timed(jax.jit(jax.vmap(chain)).lower(*arguments).compile(), *arguments)
    return by_mcmcjax({"x": np.asarray(positions)}) / seconds


def slices(scale, seed):
    for name, build in PLAIN.items():
        log_density, dimension = build()
        rates, starts = ours(mj.Slice(), log_density, dimension, int(2000 * scale), seed)
        # The peer gets brackets of three posterior sds, and the better of its two forms.
        widths, out = 3 * starts.std(0), blackjax.mcmc.slice.stepping_out
        forms = (
            (blackjax.coordinate_slice(log_density, initial_widths=widths, interval=out), 500),
            (blackjax.slice_sampling(log_density, width=widths.mean(), interval=out), 4000),
        )
        best = max(theirs(form, starts, int(draws * scale), seed) for form, draws in forms)
        yield name, rates | {"blackjax": best}


def ellipses(scale, seed):
    for name, build in LATENT.items():
        log_likelihood, covariance = build()
        whole, size, draws = (
            with_prior(log_likelihood, covariance),
            len(covariance),
            int(6000 * scale),
        )
        given = mj.EllipticalSlice(mean=0, covariance=covariance)
        rates, starts = ours(given, whole, size, draws, seed)
        peer = blackjax.elliptical_slice(log_likelihood, mean=np.zeros(size), cov=covariance)
        peer = {"blackjax": theirs(peer, starts, draws, seed)}
        yield f"{name}, prior given", rates | peer
        if size <= 50:
            yield f"{name}, learned", ours(mj.EllipticalSlice(), whole, size, draws, seed)[0] | peer


def two_modes(x):
    parts = np.log(0.8) + norm.logpdf(x, 10).sum(), np.log(0.2) + norm.logpdf(x, -10).sum()
    return jnp.logaddexp(*parts)


def regression(points=50, dimension=10):
    x, _ = logistic_data(points, dimension)
    y = np.random.default_rng(1).normal(x @ np.linspace(-1, 1, dimension))
    evidence = multivariate_normal.logpdf(y, np.zeros(points), np.eye(points) + 4 * x @ x.T)
    return lambda beta: norm.logpdf(y, x @ beta).sum(), 2.0, dimension, float(evidence)


# The log likelihood, the prior's sd, the dimension and the log evidence.
EVIDENCE = {
    "regression": regression,
    "two_modes": lambda: (two_modes, 10.0, 5, 5 * float(norm.logpdf(10, 0, 101**0.5))),
}
# Of the peer at each temperature. With fewer, its error on the regression is mostly bias.
MOVES = {"regression": (8,), "two_modes": (1, 3)}
REPEATS = {"regression": 6, "two_modes": 24}


def peer_smc(log_prior, log_likelihood, sd, dimension, particles, moves, leapfrogs):
    """Adaptive tempering with HMC, whose metric and step size are retuned at each temperature."""
    hmc = blackjax.hmc.build_kernel()

    def stage(loop):
        key, state, step_size, total = loop
        key, own = jax.random.split(key)
        settings = {
            "step_size": step_size,
            "inverse_mass_matrix": jnp.cov(state.particles.T, aweights=state.weights),
            "num_integration_steps": leapfrogs,
        }
        state, info = blackjax.adaptive_tempered_smc(
            log_prior,
            log_likelihood,
            hmc,
            blackjax.hmc.init,
            blackjax.smc.extend_params(settings),
            resampling.systematic,
            0.6,
            num_mcmc_steps=moves,
        ).step(own, state)
        step_size *= jnp.exp(info.update_info.acceptance_rate.mean() - 0.8)
        return key, state, jnp.minimum(step_size, 0.6), total + info.log_likelihood_increment

    def log_evidence(key):
        first, rest = jax.random.split(key)
        state = blackjax.smc.tempered.init(sd * jax.random.normal(first, (particles, dimension)))
        loop = rest, state, jnp.array(0.4), jnp.zeros(())
        return jax.lax.while_loop(lambda loop: loop[1].tempering_param < 1, stage, loop)[-1]

    return jax.jit(log_evidence)


def evidences(scale, seed):
    """The peer's time to reach our error assumes that its own falls as 1/√time."""
    for name, build in EVIDENCE.items():
        log_likelihood, sd, dimension, truth = build()

        def log_prior(x, sd=sd):
            return norm.logpdf(x, 0, sd).sum()

        def our_run(seed, log_likelihood=log_likelihood, log_prior=log_prior, size=dimension):
            def whole(x):
                return log_prior(x) + log_likelihood(x)

            options = {"reference": log_prior, "particles": PARTICLES, "seed": seed}
            return mj.smc(whole, np.zeros(size), **options).log_evidence

        runs, errors = {"ours": our_run}, []
        for moves in MOVES[name]:
            peer = peer_smc(log_prior, log_likelihood, sd, dimension, PARTICLES, moves, 4)
            runs[f"BlackJAX, {moves} moves"] = lambda seed, peer=peer: peer(jax.random.key(seed))
        for label, run in runs.items():
            _, cold = timed(run, 0)
            seeds = range(1000 * seed + 1, 1000 * seed + 1 + int(REPEATS[name] * scale))
            values, seconds = np.transpose([timed(run, each) for each in seeds])
            error = float(np.sqrt(np.mean((values - truth) ** 2)))
            result = {"error": error, "seconds": seconds.mean(), "cold": cold}
            errors.append(error)
            result["to_our_error"] = seconds.mean() * (error / errors[0]) ** 2
            yield f"{name}, {label}", result


def pressures(coefficients):
    """At four wells, where (e^u·p′)′ = 0, p runs from 0 to 2, and u is a cosine series."""
    size = len(coefficients)
    u = jax.scipy.fft.idct(jnp.pad(coefficients[:-1], (1, 0)), norm="ortho") * size**0.5
    resistance = jnp.exp(-u).reshape(5, -1).sum(1).cumsum()
    return 2 * resistance[:-1] / resistance[-1]


def flow(coefficients):
    k = np.arange(1, len(coefficients) + 1)
    misfit = (pressures(coefficients) - np.array([0.25, 0.7, 1.3, 1.5])) / 0.05
    return -((k * coefficients) ** 2).sum() / 2 - (misfit**2).sum() / 2


def grids(scale, seed):
    """The autocorrelation is that of the first coefficient, at a lag of 50 transitions."""
    for size in 100, 1000, 10_000:
        sds, keys = 1 / np.arange(1, size + 1), jax.random.split(jax.random.key(seed), 3)
        starts = sds * jax.random.normal(keys[0], (CHAINS, size))
        kernel, states = mj.warmup(
            keys[1], mj.CrankNicolson(mean=0, covariance=sds**2), flow, starts, 1000
        )
        _, x, stats = mj.run(
            keys[2], kernel, flow, states, int(6000 * scale), observe=lambda x: x[0]
        )
        result = {
            "step_size": float(kernel.step_size),
            "acceptance": float(stats["acceptance_rate"].mean()),
            "autocorrelation": float(np.corrcoef(x[:, 50:].ravel(), x[:, :-50].ravel())[0, 1]),
        }
        yield size, result


def modes(scale, seed):
    """Errors over the reported errors, whose root mean square should be near one."""
    for dimension in 2, 10:
        run = functools.partial(mj.smc, two_modes, np.full(dimension, -10))
        fits = [run(seed=1000 * seed + each) for each in range(int(20 * scale))]
        rows = [
            (fit.log_evidence, fit.log_evidence_error, fit.summary().row("x[0]")) for fit in fits
        ]
        scores = np.array([(z / error, (x["mean"] - 6) / x["mcse"]) for z, error, x in rows])
        yield (
            dimension,
            {
                "evidence_error": float(np.mean([error for _, error, _ in rows])),
                "weight": float(np.mean([(fit.draws[..., 0] > 0).mean() for fit in fits])),
                "evidence_score": float(np.sqrt(np.mean(scores[:, 0] ** 2))),
                "mean_score": float(np.sqrt(np.mean(scores[:, 1] ** 2))),
                "worst_score": float(abs(scores).max()),
            },
        )


PARTS = {"slice": slices, "elliptical": ellipses, "smc": evidences, "grid": grids, "modes": modes}


def main():
    parser = option_parser(__doc__, "recipes", parts=(PARTS, PARTS))
    parser.add_argument("--scale", type=float, default=1.0, help="of the draws and repetitions")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    results = Results(options.output)
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", mj.SamplingWarning)
    for part in options.parts:
        for case, result in () if options.report else PARTS[part](options.scale, options.seed):
            results.add(
                {"part": part, "case": case, "seed": options.seed}, result | {"outcome": "ok"}
            )
        shown = Results(options.output)
        shown.runs = results.where(part=part)
        if shown.runs:
            fields = [key for key in shown.runs[0] if key not in ("part", "outcome", "machine")]
            print(shown.table({field: field for field in fields}), end="\n\n")


if __name__ == "__main__":
    main()
