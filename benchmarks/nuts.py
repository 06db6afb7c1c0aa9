"""`mj.NUTS` beside NumPyro's vectorized NUTS, with the same chains, starts and draws, in float64.

    python -m benchmarks.nuts

Vectorized chains wait for the deepest tree, so a transition costs the number of chains times its
largest `n_steps`. ESS per gradient counts all of that, and the useful share is the part that the
chains' own trees needed. ESS, judged by ArviZ, and seconds are those of the sampling phase; our
seconds include our convergence checks.
"""

import itertools

import mcmcjax as mj
from benchmarks import ess, models, peers
from benchmarks.results import Results, option_parser
from benchmarks.samplers import OURS, Flat, start_jax
from benchmarks.worker import Worker

SAMPLERS = (OURS, "numpyro_diag", "numpyro_dense")
NUMPYRO_WARMUP = 400
DRAWS = 200
COLUMNS = {
    "Posterior": "posterior",
    "Chains": "chains",
    "Sampler": "sampler",
    "Outcome": "outcome",
    "ESS per gradient": "ess_per_gradient",
    "Useful share": "useful_share",
    "ESS per second": "ess_per_second",
}


def run_case(posterior, chains, sampler, seed):
    start_jax("vectorized", x64=True)
    flat = Flat(models.POSTERIORS[posterior]())
    if sampler == OURS:
        run = flat.ours(kernel=mj.NUTS(), draws=DRAWS)
    else:
        dense = sampler == "numpyro_dense"
        run = flat.peer(peers.numpyro_nuts, dense=dense, warmup=NUMPYRO_WARMUP, draws=DRAWS)
    result = flat.measure(run, flat.starts(chains, seed), seed)
    if "gradients" in result:
        result["useful_share"] = result["useful_gradients"] / result["gradients"]
    return result


def main():
    parser = option_parser(
        __doc__,
        "nuts",
        posteriors=(models.POSTERIORS, ["eight_schools", "ark"]),
        samplers=(SAMPLERS, SAMPLERS),
    )
    parser.add_argument("--chains", nargs="+", type=int, default=[16, 128])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each run")
    options = parser.parse_args()
    results = Results(options.output)
    cases = itertools.product(options.posteriors, options.chains, options.samplers)
    with Worker() as worker:
        for posterior, chains, sampler in [] if options.report else cases:
            case = dict(posterior=posterior, chains=chains, sampler=sampler, seed=options.seed)
            result = worker.call(run_case, case, options.timeout)
            results.add(case, ess.with_rates(result, ess.by_arviz))
    print(results.table(COLUMNS))


if __name__ == "__main__":
    main()
