"""Densities in plain NumPy, beside emcee.

    python -m benchmarks.without_jax

Both start from uniform points within ±2 in the unconstrained space, and every call of the function
counts. Ours is the default call, checks included. ArviZ judges the ESS of both: the smallest of
bulk and tail over the reported quantities, with walkers as chains.

emcee gets max(32, 4d) walkers and each of its moves in turn. It runs until it has the ESS that ours
stops at, or for --budget evaluations. With hindsight, it then discards whichever burn-in leaves the
largest ESS among those that leave the right answer. Its figure is that of its best move. If no move
is right, it gets the ESS of its best wrong run.

`--pool` times a density of 10 ms with a pool of two processes and with none. Compiling is on the
clock, and the start of the workers is not.
"""

import multiprocessing
import time
from dataclasses import replace

import emcee
import jax
import numpy as np
from scipy.signal import lfilter

import mcmcjax as mj
from benchmarks import ess, models
from benchmarks.results import Results, markdown, option_parser
from mcmcjax.core.layout import Layout

OURS = "mcmcjax"
MOVES = {
    "stretch": lambda: emcee.moves.StretchMove(),
    "differential": lambda: emcee.moves.DEMove(),
    "snooker": lambda: [(emcee.moves.DEMove(), 0.8), (emcee.moves.DESnookerMove(), 0.2)],
    "kde": lambda: emcee.moves.KDEMove(),
}
EMCEE_ESS = 2000


def normal(x, mean=0.0, sd=1.0):
    return np.sum(-(((x - mean) / sd) ** 2) / 2 - np.log(sd))


def cauchy(x, scale):
    return -np.log1p((x / scale) ** 2)


def eight_schools(p, data):
    prior = normal(p["mu"], 0, 5) + cauchy(p["tau"], 5) + normal(p["z"])
    return prior + normal(data["y"], p["mu"] + p["tau"] * p["z"], data["sigma"])


def earn_height(p, data):
    return normal(data["y"], data["X"] @ p["beta"], p["sigma"])


def kidiq(p, data):
    return cauchy(p["sigma"], 2.5) + earn_height(p, data)


def ark(p, data):
    prior = normal(p["alpha"], 0, 10) + normal(p["beta"], 0, 10) + cauchy(p["sigma"], 2.5)
    return prior + normal(data["y"], p["alpha"] + data["lagged"] @ p["beta"], p["sigma"])


def garch(p, data):
    shocks = data["y"] - p["mu"]
    inputs = np.append(data["sigma1"] ** 2, p["alpha0"] + p["shares"][0] * shocks[:-1] ** 2)
    return normal(shocks, 0, np.sqrt(lfilter([1], [1, -p["shares"][1]], inputs)))


def banana(p, data):
    """The strongly twisted normal of Haario, Saksman and Tamminen (1999), in ten dimensions."""
    x = p["x"]
    return normal(x[0], 0, 10) + normal(x[1] + 0.1 * x[0] ** 2 - 10) + normal(x[2:])


def posterior(name):
    if name != "banana":
        return replace(models.POSTERIORS[name](), log_density=globals()[name])
    sds = np.array([10, 201**0.5, *[1] * 8])
    return models.Posterior(banana, {"x": np.zeros(10)}, {}, {}, {"x": (np.zeros(10), sds)})


def run_ours(model, seed):
    calls = 0

    def counted(params, data):
        nonlocal calls
        calls += 1
        return model.log_density(params, data)

    fit = replace(model, log_density=mj.from_function(counted)).sample(seed=seed)
    reported = model.reported(fit.draws)
    return model.is_right(reported), ess.by_arviz(reported), calls


def run_emcee(model, move, seed, options):
    target = mj.Target(model.log_density, model.data, model.constraints)
    layout = Layout.of(target.unconstrain(model.init))
    walkers = max(32, 4 * layout.size)

    def log_densities(x):
        params = jax.tree.leaves(target.constrain(layout.unravel(x)))
        points = (layout.structure.unflatten(own) for own in zip(*params, strict=True))
        values = np.array([model.log_density(point, model.data) for point in points])
        return np.nan_to_num(values + np.asarray(jacobians(x)), nan=-np.inf, neginf=-np.inf)

    jacobians = jax.jit(jax.vmap(lambda x: target.transform(layout.unravel(x))[1] + 0 * x[0]))
    sampler = emcee.EnsembleSampler(
        walkers, layout.size, log_densities, moves=MOVES[move](), vectorize=True
    )
    sampler.random_state = np.random.RandomState(seed).get_state()
    state = np.random.default_rng(seed).uniform(-2, 2, (walkers, layout.size))
    steps, most = 400, options.budget // walkers
    while True:
        state = sampler.run_mcmc(state, steps - sampler.iteration, skip_initial_state_check=True)
        # This leaves ten draws or more for each effective one, and saves most of the judging.
        chain = sampler.get_chain(thin=max(steps // 600, 1)).swapaxes(0, 1)
        draws = target.constrain(layout.unravel(chain))
        reported = model.reported(draws)
        kept = (
            {name: values[:, int(share * chain.shape[1]) :] for name, values in reported.items()}
            for share in (0.05, 0.15, 0.3, 0.5, 0.75)
        )
        is_right, size = max((model.is_right(part), ess.by_arviz(part)) for part in kept)
        if (is_right and size >= EMCEE_ESS) or steps >= most:
            return is_right, size, walkers * (steps + 1)
        growth = np.clip(EMCEE_ESS / size, 1.2, 4) if is_right else 3
        steps = min(int(growth * steps), most)


def measure(case, options):
    model, start = posterior(case["posterior"]), time.perf_counter()
    with jax.enable_x64(True), np.errstate(all="ignore"):
        try:
            if case["sampler"] == OURS:
                is_right, size, calls = run_ours(model, case["seed"])
            else:
                is_right, size, calls = run_emcee(model, case["sampler"], case["seed"], options)
        except (mj.SamplingError, np.linalg.LinAlgError) as error:
            return {"outcome": "failed", "message": str(error)}
    return {
        "outcome": "right" if is_right else "wrong",
        "ess": size,
        "evaluations": calls,
        "rate": size / calls,
        "seconds": time.perf_counter() - start,
    }


def report(results):
    def rate(name, sampler, outcome):
        runs = results.where(posterior=name, sampler=sampler, outcome=outcome)
        return float(np.median([run["rate"] for run in runs])) if runs else 0.0

    rows = []
    for name in dict.fromkeys(run["posterior"] for run in results.runs):
        outcome = "right" if any(rate(name, move, "right") for move in MOVES) else "wrong"
        best, move = max((rate(name, move, outcome), move) for move in MOVES)
        runs, ours = results.where(posterior=name, sampler=OURS), rate(name, OURS, "right")
        score = f"{sum(run['outcome'] == 'right' for run in runs)}/{len(runs)}"
        calls = float(np.median([run.get("evaluations", np.inf) for run in runs]))
        rows.append([name, score, calls, ours, best, f"{move}, {outcome}", ours / (best or np.nan)])
    headings = ["Posterior", "Right", "Evaluations", "ESS an evaluation", "emcee", "Move", "Ratio"]
    mean = np.exp(np.mean(np.log([row[-1] for row in rows])))
    return f"{markdown(headings, rows)}\n\nGeometric mean: {mean:.1f}"


def slow_density(x):
    """10 ms of one core."""
    end = time.process_time() + 0.01
    while time.process_time() < end:
        pass
    return normal(x)


def time_the_pool():
    seconds = []
    with multiprocessing.Pool(2) as pool:
        pool.map(slow_density, np.zeros((400, 3)))
        jax.devices()
        for own in pool, None:
            start = time.perf_counter()
            fit = mj.sample(mj.from_function(slow_density, pool=own), np.zeros(3), seed=1)
            seconds.append(time.perf_counter() - start)
            print(f"{'a' if own else 'no'} pool: {seconds[-1]:.1f} s, {fit.cost}", flush=True)
    print(f"Speed-up: {seconds[1] / seconds[0]:.2f}")


def main():
    names = ["eight_schools", "kidiq", "earn_height", "ark", "garch", "banana"]
    samplers = [OURS, *MOVES]
    parser = option_parser(
        __doc__, "without_jax", posteriors=(names, names), samplers=(samplers, samplers)
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--budget", type=int, default=150_000, help="evaluations for emcee")
    parser.add_argument("--pool", action="store_true")
    options = parser.parse_args()
    if options.pool:
        return time_the_pool()
    results = Results(options.output, emcee=emcee.__version__)
    for name in [] if options.report else options.posteriors:
        for sampler in options.samplers:
            case = {"posterior": name, "sampler": sampler}
            results.add_seeds(case, options.seeds, lambda case: measure(case, options))
    print(report(results))


if __name__ == "__main__":
    main()
