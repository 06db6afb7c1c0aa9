"""Many chains on an accelerator, beside NumPyro's vectorized NUTS and BlackJAX's ChEES.

    python -m benchmarks.gpu            # stops within --budget plus --study-budget seconds
    python -m benchmarks.gpu --small    # a check of this script, on the CPU

Each run has a fresh process to itself. All get the same starts and number of draws, in float32 with
full-precision matrix products. Cold seconds run from the call to the draws on the host. ESS per
second is that of the sampling phase, our convergence checks included, with ESS from
`mj.diagnostics`. A peer that is not installed is left out. Sizes go up, and a run is skipped if the
last size suggests that it would not end in time.

Then the scaling study takes the random walk, MALA and HMC up to a million dimensions.
"""

import importlib.util
import itertools
import math
import os
import time

import jax
import numpy as np

import mcmcjax as mj
from benchmarks import ess, peers, synthetic
from benchmarks.results import Results, option_parser
from benchmarks.samplers import OURS, Flat, start_jax
from benchmarks.worker import in_fresh_process

PEERS = {"numpyro": peers.numpyro_nuts, "blackjax": peers.blackjax_chees}
CHAINS = (256, 4096, 65536)
SMALL_CHAINS = (128,)
SUPERCHAINS = 16  # chains share starts, so that nested R-hat can judge short ones
PEER_WARMUP = 256
MOST_SHARES = 3  # a run may take this many times an even share of the time that is left
COLUMNS = {
    "Posterior": "posterior",
    "Chains": "chains",
    "Sampler": "sampler",
    "Outcome": "outcome",
    "Cold seconds": "seconds",
    "ESS": "ess",
    "ESS per second": "ess_per_second",
    "Device": "device",
}
STUDIED = {
    "RandomWalk": mj.RandomWalk(),
    "MALA": mj.MALA(),
    "HMC": mj.HMC(trajectory_length=math.pi / 2),
}
STUDY = {"dims": [10**power for power in range(2, 7)]}
SMALL_STUDY = {"dims": [16, 64], "chains": 32, "steps": 64}
STUDY_COLUMNS = {
    "Kernel": "kernel",
    "Largest d": "dimension",
    "Outcome": "outcome",
    "Cold seconds": "seconds",
    "Best acceptance": "acceptance",
    "Its limit": "acceptance_limit",
    "Exponent": "exponent",
    "In the limit": "exponent_limit",
    "Device": "device",
}


def run_case(posterior, chains, sampler, draws, seed):
    start_jax(sampler, x64=False)
    flat = Flat(synthetic.POSTERIORS[posterior]())
    if sampler == OURS:
        run = flat.ours(draws=draws, dtype="float32")
    else:
        run = flat.peer(PEERS[sampler], warmup=PEER_WARMUP, draws=draws)
    starts = flat.starts(SUPERCHAINS, seed)[np.arange(chains) * SUPERCHAINS // chains]
    result = ess.with_rates(flat.measure(run, starts, seed), ess.by_mcmcjax)
    return result | {"device": jax.devices()[0].device_kind}


def run_all(results, options, sizes, deadline):
    """Run every case that there is time for, and return their results."""
    samplers = [s for s in options.samplers if s == OURS or importlib.util.find_spec(s)]
    cases = list(itertools.product(sizes, options.posteriors, samplers))
    last_seconds, finished = {}, []
    for index, (chains, posterior, sampler) in enumerate(cases):
        began = time.monotonic()
        allowed = (deadline - began) * min(MOST_SHARES / (len(cases) - index), 1)
        # About a million draws in all, within what can be judged and what fits in memory.
        draws = 64 if options.small else int(np.clip(2**20 // chains, 32, 512))
        case = dict(posterior=posterior, chains=chains, sampler=sampler, draws=draws, seed=1)
        if allowed <= last_seconds.get((posterior, sampler), 0):
            result = {"outcome": "skipped"}
        else:
            result = in_fresh_process(run_case, case, allowed)
            timed_out = result["outcome"] == "timeout"
            last_seconds[posterior, sampler] = np.inf if timed_out else time.monotonic() - began
        results.add(case, result)
        finished.append(case | result)
    return finished


def study_case(kernel, size):
    began = time.perf_counter()
    found = mj.scaling.study(STUDIED[kernel], seed=1, **size)
    return {
        "outcome": "done",
        "seconds": time.perf_counter() - began,
        "acceptance": found.optimal_acceptance[-1],
        "acceptance_limit": found.limit.optimal_acceptance,
        "exponent": found.exponent,
        "exponent_limit": found.limit.exponent,
        "device": jax.devices()[0].device_kind,
        "study": found.to_dict(),
    }


def study_all(results, size, deadline):
    """Study each kernel, the cheapest first, in the time that is left. Return their results."""
    finished = []
    for kernel in STUDIED:
        allowed = max(deadline - time.monotonic(), 0)
        finished.append(in_fresh_process(study_case, {"kernel": kernel, "size": size}, allowed))
        results.add({"kernel": kernel, "dimension": max(size["dims"])}, finished[-1])
    return finished


def main():
    began, samplers = time.monotonic(), [OURS, *PEERS]
    parser = option_parser(
        __doc__,
        "gpu",
        posteriors=(synthetic.POSTERIORS, synthetic.POSTERIORS),
        samplers=(samplers, samplers),
    )
    parser.add_argument("--chains", nargs="+", type=int, help=f"default: {CHAINS}")
    parser.add_argument("--budget", type=float, default=300, help="seconds for all posteriors")
    parser.add_argument("--study-budget", type=float, default=150, help="seconds; 0 for no study")
    parser.add_argument("--small", action="store_true", help="few chains, on the CPU")
    options = parser.parse_args()
    if options.small:
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the workers; this process starts no backend
    sizes = sorted(options.chains or (SMALL_CHAINS if options.small else CHAINS))
    results = Results(options.output)
    runs = [] if options.report else run_all(results, options, sizes, began + options.budget)
    print(results.table(COLUMNS), end="\n\n")
    studies, studied = Results(options.output.with_stem(options.output.stem + "_scaling")), []
    if options.study_budget and not options.report:
        size = SMALL_STUDY if options.small else STUDY
        studied = study_all(studies, size, time.monotonic() + options.study_budget)
    print(studies.table(STUDY_COLUMNS))
    if any(run["outcome"] == "crashed" for run in runs + studied):
        raise SystemExit("A run crashed.")
    if options.small and any(run["outcome"] != "right" for run in runs if run["sampler"] == OURS):
        raise SystemExit(f"{OURS} was not right on every posterior.")


if __name__ == "__main__":
    main()
