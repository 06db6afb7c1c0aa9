"""The automatic sampler as pure functions: `mj.warmup` and `mj.run` inside one `jax.jit`.

    python -m benchmarks.pure

Sixteen chains start uniformly in (-2, 2). A run is *right* or *wrong* against the reference, and
`mj.diagnostics.converged` is computed in the same program. Wrong and converged is a failure.
"""

import time

import jax
import numpy as np

import mcmcjax as mj
from benchmarks import catalogue
from benchmarks.results import Results, markdown, option_parser
from benchmarks.samplers import judge

CHAINS = 16


def measurer(posterior, options):
    """A function from a case to its result. All seeds share one program."""
    target = mj.Target(posterior.log_density, posterior.data, posterior.constraints)
    origin = target.unconstrain(jax.tree.map(np.asarray, posterior.init))

    @jax.jit
    def program(key, starts):
        for_tuning, for_drawing = jax.random.split(key)
        kernel, states = mj.warmup(for_tuning, None, target, starts, options.warmup)
        draws = target.constrain(mj.run(for_drawing, kernel, target, states, options.draws)[1])
        return draws, mj.diagnostics.converged(draws)

    def measure(case):
        rng, began = np.random.default_rng(case["seed"]), time.perf_counter()
        starts = jax.tree.map(lambda u: rng.uniform(-2, 2, (CHAINS, *u.shape)), origin)
        draws, converged = jax.device_get(program(jax.random.key(case["seed"]), starts))
        result = {"converged": bool(converged), "seconds": time.perf_counter() - began}
        return judge(posterior, posterior.reported(draws)) | result

    return measure


def main():
    parser = option_parser(
        __doc__,
        "pure",
        posteriors=(catalogue.POSTERIORS, catalogue.GROUPS["Real"]),
        dtypes=(["float64", "float32"], ["float64", "float32"]),
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--warmup", type=int, default=500)
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()
    results, rows = Results(options.output), []
    for name in options.posteriors:
        for dtype in options.dtypes:
            case = {"posterior": name, "dtype": dtype}
            if not options.report:
                with jax.enable_x64(dtype == "float64"):
                    measure = measurer(catalogue.POSTERIORS[name](), options)
                    results.add_seeds(case, range(1, options.seeds + 1), measure)
            runs = [(run["outcome"], run["converged"]) for run in results.where(**case)]
            rows.append(
                [
                    name,
                    dtype,
                    *(runs.count((o, c)) for o in ("right", "wrong") for c in (True, False)),
                ]
            )
    print(
        markdown(
            [
                "Posterior",
                "dtype",
                "Right",
                "Right, not converged",
                "Wrong",
                "Wrong, not converged",
            ],
            rows,
        )
    )
    if any(row[4] for row in rows):
        raise SystemExit("A wrong run was judged to have converged.")


if __name__ == "__main__":
    main()
