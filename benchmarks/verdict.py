"""How often a fit that comes back is wrong, and how often an ordinary target is refused.

    python -m benchmarks.verdict

The targets are those of benchmarks/exact.py. A fit is *wrong* if a marginal probability or a
component's weight is off by five standard errors at an ESS of 500. It is *unseen* if it is right
but for components that `init`, the starts and every visited point all lay outside of.
NumPyro runs four chains of NUTS from like starts. It is *refused* at R-hat > 1.01 or ESS < 400.
"""

import collections
import functools
import time
from unittest import mock

import jax
import numpy as np

import mcmcjax as mj
from benchmarks import exact
from benchmarks.results import Results, markdown, option_parser
from mcmcjax.api.checks import faults

REGIMES = {"16": {"chains": 16}, "2048": {"chains": 2048, "dtype": "float32"}, "numpyro": {}}
OUTCOMES = "right", "unseen", "wrong", "refused"
MOST_SECONDS = 60  # after which a run counts as refused


def ours(case, seed, options):
    seen = [case.init[None] if case.starts is None else case.starts]

    def watched(backend, run, block):
        if not case.is_unimodal:
            x = np.asarray(block.rows.states.position)[: block.steps].reshape(-1, len(case.init))
            # One point of each component is enough to say that it was visited.
            seen.append(x[exact.responsibilities(x, case.data, within_reach=True).argmax(0)])
        return faults.read_block(backend, run, block)

    try:
        with mock.patch("mcmcjax.api.sampler.read_block", watched):
            fit = case.call(seed=seed, progress=False, max_seconds=MOST_SECONDS, **options)
    except (mj.SamplingError, ValueError) as error:
        return {"outcome": "refused", "message": str(error)[:200]}
    return {"outcome": case.verdict(fit.draws, np.concatenate(seen)), "events": fit.tuning.events}


@functools.cache
def _nuts(log_density, constraints):
    from numpyro.infer.hmc import hmc

    def chain(key, start, data):
        target = mj.Target(log_density, data, constraints)
        init, step = hmc(lambda u: -target(u), algo="NUTS")
        state = init(start, num_warmup=1000, rng_key=key)
        _, path = jax.lax.scan(lambda s, _: ((s := step(s)), s.z), state, length=2000)
        return target.constrain(path)

    return jax.jit(
        lambda keys, starts, data: jax.lax.map(lambda own: chain(*own, data), (keys, starts))
    )


def numpyro(case, seed):
    with jax.enable_x64(True):
        origin = mj.Target(case.log_density, None, case.constraints).unconstrain(case.init)
        starts = origin + np.random.default_rng(seed).uniform(-2, 2, (4, len(origin)))
        starts = starts if case.starts is None else case.starts[:4]
        keys = jax.random.split(jax.random.key(seed), 4)
        path = np.asarray(_nuts(case.log_density, case.constraints)(keys, starts, case.data))
    if not mj.diagnostics.converged(path[:, 1000:], ess=400):
        return {"outcome": "refused"}
    seen = np.concatenate([[case.init] if case.starts is None else starts, *path])
    return {"outcome": case.verdict(path[:, 1000:], seen)}


def main():
    parser = option_parser(__doc__, "verdict", regimes=(REGIMES, REGIMES))
    parser.add_argument("--first", type=int, default=10_000, help="the first target's seed")
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    results, rows = Results(options.output), []
    for regime in options.regimes:
        for seed in [] if options.report else range(options.first, options.first + options.count):
            case, began = exact.generate(seed), time.perf_counter()
            result = (
                numpyro(case, seed)
                if regime == "numpyro"
                else ours(case, seed, dict(REGIMES[regime]))
            )
            result |= {"is_unimodal": case.is_unimodal, "seconds": time.perf_counter() - began}
            results.add(
                {"regime": regime, "seed": seed, "family": case.family, "d": len(case.init)}, result
            )
        for is_unimodal in True, False:
            counts = collections.Counter(
                run["outcome"] for run in results.where(regime=regime, is_unimodal=is_unimodal)
            )
            rows.append(
                [regime, "unimodal" if is_unimodal else "mixtures", *(counts[o] for o in OUTCOMES)]
            )
    print(markdown(["Regime", "Targets", *map(str.capitalize, OUTCOMES)], rows))


if __name__ == "__main__":
    main()
