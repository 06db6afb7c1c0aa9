"""Speed on real posteriors, beside NumPyro, nutpie and BlackJAX.

    python -m benchmarks.posteriors

Each run has a fresh process to itself, in float64, from the same uniform starts. Imports and the
backend's start-up are off the clock. ArviZ judges the ESS of all: the smallest of bulk and tail
over the reported quantities.

Cold seconds to ESS 1,000 run from the call to the draws, compiling and warm-up included. A peer
draws a fixed number, so its sampling time, and nothing else, is scaled down or up to what ESS 1,000
needs. Ours is the wall time of the default call, its checks included, and is never scaled down
(it is scaled up like a peer's if ArviZ finds less than 1,000).

ESS per second and per gradient are those of the sampling phase, padded work included. Each figure
is the median over the seeds that came out right, and the best peer is chosen for each figure anew.
"""

import statistics

from benchmarks import ess, models
from benchmarks.results import Results, cell, markdown, option_parser
from benchmarks.samplers import OURS, PEERS, Flat, start_jax
from benchmarks.worker import in_fresh_process

TARGET_ESS = 1000
OUR_CHAINS = 16
SAMPLERS = [OURS, *PEERS]
FIRST_EIGHT = [build.__name__ for build in models.WELL_BEHAVED]
# field -> (heading, which of several is the best)
MEASURES = {
    "cold_seconds": ("Cold seconds to ESS 1,000", min),
    "ess_per_second": ("ESS per second", max),
    "ess_per_gradient": ("ESS per gradient", max),
}


def run_case(posterior, sampler, seed):
    start_jax(sampler, x64=True)
    flat = Flat(models.POSTERIORS[posterior]())
    is_ours = sampler == OURS
    run, chains = (flat.ours(), OUR_CHAINS) if is_ours else flat.named_peer(sampler, posterior)
    return flat.measure(run, flat.starts(chains, seed), seed)


def measure(case, timeout):
    result = ess.with_rates(in_fresh_process(run_case, case, timeout), ess.by_arviz)
    if "ess" in result:
        scale = max(TARGET_ESS / result["ess"], 1 if case["sampler"] == OURS else 0)
        result["cold_seconds"] = result["seconds"] + (scale - 1) * result["sampling_seconds"]
    return result


def report(results):
    posteriors = [name for name in models.POSTERIORS if results.where(posterior=name)]
    rows = [
        [name, *(_score(results.where(posterior=name, sampler=s)) for s in SAMPLERS)]
        for name in posteriors
    ]
    sections = ["### Runs that are right", markdown(["Posterior", *SAMPLERS], rows)]
    for field, (heading, _) in MEASURES.items():
        sections += [f"### {heading}", _comparison(results, posteriors, field)]
    return "\n\n".join(sections)


def _score(runs):
    outcomes = [run["outcome"] for run in runs if run["outcome"] != "skipped"]
    others = ", ".join(sorted(set(outcomes) - {"right"}))
    score = f"{outcomes.count('right')}/{len(outcomes)}" + (f" ({others})" if others else "")
    return score if runs else None


def _comparison(results, posteriors, field):
    best_of = MEASURES[field][1]
    rows, leads = [], []
    for name in posteriors:
        medians = {
            sampler: statistics.median(run[field] for run in runs)
            for sampler in SAMPLERS
            if (runs := results.where(posterior=name, sampler=sampler, outcome="right"))
        }
        ours, lead = medians.pop(OURS, None), None
        peer = best_of(medians, key=medians.get, default=None)
        if ours and peer:
            lead = ours / medians[peer] if best_of is max else medians[peer] / ours
            leads += [lead] * (name in FIRST_EIGHT)
        rows.append([name, ours, medians.get(peer), peer, lead and f"{cell(lead)}×"])
    if leads:
        label = f"Geometric mean, {len(leads)} of the first eight"
        rows.append([label, "", "", "", f"{cell(statistics.geometric_mean(leads))}×"])
    return markdown(["Posterior", OURS, "Best peer", "Which", "Our lead"], rows)


def main():
    parser = option_parser(
        __doc__,
        "posteriors",
        posteriors=(models.POSTERIORS, FIRST_EIGHT),
        samplers=(SAMPLERS, SAMPLERS),
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--timeout", type=float, default=40, help="seconds for each process")
    options = parser.parse_args()
    results = Results(options.output)
    for posterior in [] if options.report else options.posteriors:
        for sampler in options.samplers:
            case = {"posterior": posterior, "sampler": sampler}
            results.add_seeds(case, options.seeds, lambda case: measure(case, options.timeout))
    print(report(results))


if __name__ == "__main__":
    main()
