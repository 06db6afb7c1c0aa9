"""How often default settings give the right answer, with x64 on and with it off.

    python -m benchmarks.robustness

We start from a model's uninformed `init`, and a peer from points uniform in (-2, 2). With x64 off
the peers' density is in float32. A false alarm is a `SamplingError` whose draws were right after
all. A peer raises no such error, and its warnings are not counted: its draws are right or wrong.

nutpie runs under the Python 3.14 that NUTPIE_PYTHON names: see benchmarks/worker.py.
"""

import collections
import functools
import time

import jax

import mcmcjax as mj
from benchmarks import catalogue
from benchmarks.results import Results, markdown, option_parser
from benchmarks.samplers import OURS, PEERS, Flat, judge, start_jax
from benchmarks.worker import Worker, nutpie_version

COSTLY_SEEDS = 3
X64 = {"on": True, "off": False}


def run_case(posterior, sampler, x64, seed):
    start_jax(sampler, X64[x64])
    return _prepared(posterior, sampler)(seed)


@functools.lru_cache(maxsize=1)
def _prepared(name, sampler):
    """A function of the seed. It is kept, so that all seeds share its compiled programs."""
    posterior = catalogue.POSTERIORS[name]()
    if sampler == OURS:
        return functools.partial(_ours, posterior)
    flat = Flat(posterior)
    run, chains = flat.named_peer(sampler, name)

    def peer(seed):
        result = flat.measure(run, flat.starts(chains, seed), seed)
        del result["reported"]
        return result

    return peer


def _ours(posterior, seed):
    began = time.perf_counter()
    try:
        fit = posterior.sample(seed=seed, progress=False)
    except mj.SamplingError as error:
        draws = error.fit.draws
        has_draws = jax.tree.leaves(draws)[0].size > 0
        false_alarm = has_draws and posterior.is_right(posterior.reported(draws))
        return {"outcome": "raised", "false_alarm": false_alarm, "message": str(error)}
    seconds = time.perf_counter() - began
    return judge(posterior, posterior.reported(fit.draws)) | {"seconds": seconds}


def report(results):
    columns = [(s, x) for s in (OURS, *PEERS) for x in X64 if results.where(sampler=s, x64=x)]
    groups = {n: {"posterior": n} for n in catalogue.POSTERIORS if results.where(posterior=n)}
    rows = [
        [label, *(_score(results.where(sampler=s, x64=x, **group), s) for s, x in columns)]
        for label, group in (groups | {"All": {}}).items()
    ]
    legend = f"{OURS}: right / raised / wrong. Peers: right / wrong."
    return f"{legend}\n\n" + markdown(["Posterior", *(f"{s}, x64 {x}" for s, x in columns)], rows)


def _score(runs, sampler):
    counts = collections.Counter(run["outcome"] for run in runs)
    outcomes = ("right", "raised", "wrong") if sampler == OURS else ("right", "wrong")
    score = " / ".join(str(counts.pop(outcome, 0)) for outcome in outcomes)
    notes = [f"{count} {outcome}" for outcome, count in counts.items()]
    if sampler == OURS:
        notes.append(f"false alarms: {sum(run.get('false_alarm', False) for run in runs)}")
    return score + (f" ({', '.join(notes)})" if notes else "") if runs else None


def run_all(results, options, sampler, x64):
    with Worker() as worker:
        measure = functools.partial(worker.call, run_case, timeout=options.timeout)
        for posterior in options.posteriors:
            seeds = options.seeds[: COSTLY_SEEDS if posterior in catalogue.COSTLY else None]
            case = {"posterior": posterior, "sampler": sampler, "x64": x64}
            results.add_seeds(case, seeds, measure)


def main():
    parser = option_parser(
        __doc__,
        "robustness",
        posteriors=(catalogue.POSTERIORS, catalogue.POSTERIORS),
        samplers=([OURS, *PEERS], [OURS, "numpyro_diag", "nutpie_low_rank"]),
        x64=(X64, X64),
    )
    parser.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        default=list(range(1, 11)),
        help=f"costly posteriors take the first {COSTLY_SEEDS}",
    )
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each run")
    options = parser.parse_args()
    runs_nutpie = not options.report and any(s.startswith("nutpie") for s in options.samplers)
    results = Results(options.output, nutpie=nutpie_version("flatbuffers") if runs_nutpie else None)
    for sampler in [] if options.report else options.samplers:
        for x64 in options.x64:
            run_all(results, options, sampler, x64)
    print(report(results))


if __name__ == "__main__":
    main()
