"""Speed on real posteriors, beside NumPyro, nutpie and BlackJAX.

    python -m benchmarks.posteriors

Each run has a fresh process to itself, in float64, from the same uniform starts. Imports and the
backend's start-up are off the clock. ArviZ judges the ESS of all: the smallest of bulk and tail
over the reported quantities.

Cold seconds to ESS 1,000 run from the call to the draws, compiling and warm-up included. A peer
draws a fixed number, so its sampling time, and nothing else, is scaled down or up to what ESS 1,000
needs. Ours is the wall time of the default call, its checks included, and is never scaled down
(it is scaled up like a peer's if ArviZ finds less than 1,000).

ESS per gradient and per second are those of the sampling phase, padded work included. Our first is
the default call's. Our second includes the checks, and is the better of two runs of a fixed length
like the peers': with the default chains, and with ChEES's 128 where gradients are cheap.

Every configuration runs the first seed. The peer that then leads in any figure runs the others too,
until each figure's leader has run them all. A figure is the median over the seeds that were right.
A picture of the leads is written beside --output.

nutpie runs under the Python 3.14 that NUTPIE_PYTHON names: see benchmarks/worker.py.
"""

from benchmarks import catalogue, ess
from benchmarks.comparison import Measure, compare, contest
from benchmarks.picture import draw_leads
from benchmarks.results import Results, markdown, option_parser
from benchmarks.samplers import OURS, PEERS, Flat, start_jax
from benchmarks.worker import in_fresh_process, nutpie_version

TARGET_ESS = 1000
OUR_OPTIONS = {
    OURS: {},
    f"{OURS}_long": {"draws": 1000},
    f"{OURS}_128": {"chains": 128, "draws": 250},
}
SAMPLERS = [*OUR_OPTIONS, *PEERS]
MEASURES = [
    Measure("cold_seconds", "Cold seconds to ESS 1,000", min),
    Measure("ess_per_second", "ESS per second", max),
    Measure("ess_per_gradient", "ESS per gradient", max),
]
TOO_LARGE_FOR_DENSE = {"irt", "volatility", "poisson_gamma"}


def run_case(posterior, sampler, seed):
    start_jax(sampler, x64=True)
    flat = Flat(catalogue.POSTERIORS[posterior]())
    if sampler in OUR_OPTIONS:
        is_shorter = sampler != OURS and posterior in catalogue.COSTLY
        return flat.measure(
            flat.ours(**{"draws": 400} if is_shorter else OUR_OPTIONS[sampler]), None, seed
        )
    run, chains = flat.named_peer(sampler, posterior)
    return flat.measure(run, flat.starts(chains, seed), seed)


def measure(case, timeout):
    result = ess.with_rates(in_fresh_process(run_case, case, timeout), ess.by_arviz)
    if "ess" in result:
        scale = max(TARGET_ESS / result["ess"], 1 if case["sampler"] == OURS else 0)
        result["cold_seconds"] = result["seconds"] + (scale - 1) * result["sampling_seconds"]
    if case["sampler"] == OURS:
        result["ess_per_second"] = None
    elif case["sampler"] in OUR_OPTIONS:
        result["cold_seconds"] = result["ess_per_gradient"] = None
    return result


def race(results, posterior, options):
    timeout = options.timeout * (2 if posterior in catalogue.COSTLY else 1)

    def run(sampler, seeds):
        case = {"posterior": posterior, "sampler": sampler}
        results.add_seeds(case, seeds, lambda case: measure(case, timeout))

    left_out = {f"{OURS}_128"} if posterior in catalogue.COSTLY else set()
    left_out |= {"numpyro_dense"} if posterior in TOO_LARGE_FOR_DENSE else set()
    samplers = [sampler for sampler in options.samplers if sampler not in left_out]
    for sampler in samplers:
        run(sampler, options.seeds if sampler in OUR_OPTIONS else options.seeds[:1])
    waiting = set(samplers) & set(PEERS)
    while True:
        best = (contest(results.where(posterior=posterior), m).peer for m in MEASURES)
        # If no peer was right, those that were wrong get the other seeds.
        wrong = {run["sampler"] for run in results.where(posterior=posterior, outcome="wrong")}
        leaders = waiting & ({peer["sampler"] for peer in best if peer} or wrong)
        if not leaders:
            return
        waiting.remove(min(leaders))
        run(min(leaders), options.seeds[1:])


def report(results):
    rows = [
        [name, *(_score(results.where(posterior=name, sampler=s)) for s in SAMPLERS)]
        for name in catalogue.POSTERIORS
        if results.where(posterior=name)
    ]
    scores = markdown(["Posterior", *SAMPLERS], rows)
    comparison = compare(results, "posterior", catalogue.GROUPS, MEASURES)
    return f"### Runs that are right\n\n{scores}\n\n{comparison}"


def _score(runs):
    outcomes = [run["outcome"] for run in runs if run["outcome"] != "skipped"]
    others = ", ".join(sorted(set(outcomes) - {"right"}))
    score = f"{outcomes.count('right')}/{len(outcomes)}" + (f" ({others})" if others else "")
    return score if runs else None


def main():
    parser = option_parser(
        __doc__,
        "posteriors",
        posteriors=(catalogue.POSTERIORS, catalogue.TIMED),
        samplers=(SAMPLERS, SAMPLERS),
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument(
        "--timeout", type=float, default=25, help="seconds for each process; twice that if costly"
    )
    options = parser.parse_args()
    runs_nutpie = not options.report and any(s.startswith("nutpie") for s in options.samplers)
    results = Results(options.output, nutpie=nutpie_version("flatbuffers") if runs_nutpie else None)
    for posterior in [] if options.report else options.posteriors:
        race(results, posterior, options)
    print(report(results))
    draw_leads(results, MEASURES, options.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
