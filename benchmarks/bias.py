"""Gradients a chain, from a cold start, until many chains together have a low bias.

    python -m benchmarks.bias

The bias of a quantity is (error of E[x²])² / Var[x²], where E averages over the chains and over the
later half of the transitions so far. It must be under 0.01 for every quantity. Var[x²] is that of
the reference draws, or of a normal where the reference has only moments.

There are 1,024 chains, or 256 where gradients are costly, from points uniform in (-2, 2). Ours is
the default call, warm-up included. To save time, a peer is stopped at `--most` gradients, at five
times ours, or where another peer has got there. It then counts as if it had arrived, so our lead
is a lower bound. Nothing is timed.
"""

import functools
import logging
from unittest import mock

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from blackjax.adaptation import laps

from benchmarks import catalogue
from benchmarks.comparison import Measure, compare, contest
from benchmarks.results import Results, option_parser
from benchmarks.samplers import OURS, Flat, start_jax
from benchmarks.worker import Worker
from mcmcjax.api.checks import faults

LOW_BIAS = 0.01
GRADIENTS = Measure("gradients", "Gradients a chain", min)


class Bias:
    """Takes the mean squares after each transition, and stops the run once the bias is low."""

    def __init__(self, flat):
        self.flat, reference = flat, flat.posterior.reference.values()
        self._truth = np.concatenate([np.ravel(m**2 + s**2) for m, s, *_ in reference])
        self._variance = np.concatenate(
            [np.ravel(known or 4 * m**2 * s**2 + 2 * s**4) for m, s, *known in reference]
        )
        self.mean_squares = jax.jit(lambda positions: jax.vmap(self._squares)(positions).mean(0))

    def reset(self, most):
        self._history, self.most, self.is_low = [], most, False
        self.gradients = 1  # at the starts

    @property
    def is_over(self):
        return self.is_low or self.gradients >= self.most

    def add(self, mean_squares, gradients):
        if not self.is_over:
            self._history.append(np.array(mean_squares))
            self.gradients += int(gradients)
            error = np.mean(self._history[len(self._history) // 2 :], 0) - self._truth
            self.is_low = self.gradients <= self.most and all(error**2 < LOW_BIAS * self._variance)
        if self.is_over:
            raise StopIteration("Nothing more is to be measured.")

    def watch(self, positions, gradients):
        """`add`, from inside a compiled loop."""
        jax.debug.callback(self.add, self.mean_squares(positions), gradients)

    def _squares(self, x):
        posterior, params = self.flat.posterior, self.flat.parameters(x)
        values = params | posterior.derive(params, posterior.data)
        return jnp.concatenate([jnp.ravel(values[name]) for name in posterior.reference]) ** 2


def ours(bias):
    def watched(backend, run, block):
        states, infos = block.rows
        for x, n_steps in zip(states.x, infos.n_steps, strict=True):
            bias.add(bias.mean_squares(x), n_steps.max())
        return faults.read_block(backend, run, block)

    def run(starts, seed):
        with mock.patch("mcmcjax.api.sampler.read_block", watched):
            bias.flat.ours(draws=bias.most, keep="moments")(starts, seed)

    return run


def chees(bias, steps):
    """Its metric starts to adapt half-way, so a shorter run may get there sooner."""

    @jax.jit
    def run(starts, seed):
        adaptation = blackjax.chees_adaptation(
            bias.flat.log_density,
            len(starts),
            mass_matrix_estimation="diagonal",
            max_leapfrog_steps=32,
            adaptation_info_fn=lambda states, info, _: bias.watch(
                states.position, info.num_integration_steps.max()
            ),
        )
        optimiser = optax.adam(0.25, b1=0, b2=0.95)
        return adaptation.run(jax.random.key(seed), starts, 0.1, optimiser, steps)[0].state

    return run


def meads(bias, steps=2000):
    @jax.jit
    def run(starts, seed):
        adaptation = blackjax.meads_adaptation(
            bias.flat.log_density,
            len(starts),
            adaptation_info_fn=lambda states, *_: bias.watch(states.position, 1),
        )
        return adaptation.run(jax.random.key(seed), starts, steps)[0].state

    return run


def late_adjusted(bias, unadjusted=300):
    """LAPS draws its own starts, from the same distribution."""

    def run(starts, seed):
        chains, size = starts.shape

        def add(mean_squares):
            # Its adjusted phase takes 15 steps of a two-stage integrator, or a five-stage one.
            bias.add(mean_squares, 15 * (2 if size <= 200 else 5) if adjusted.called else 1)

        watch = jax.custom_batching.custom_vmap(lambda x: 0.0)

        @watch.def_vmap
        def watch_all(size, batched, positions):
            jax.debug.callback(add, bias.mean_squares(positions))
            return jnp.zeros(()), False

        with (
            mock.patch.object(laps, "Adaptation", wraps=laps.Adaptation) as adjusted,
            mock.patch("blackjax.eca.shard_map", _compiled_shard_map),
        ):
            return laps.laps(
                bias.flat.log_density,
                lambda key: jax.random.uniform(key, (size,), minval=-2, maxval=2),
                size,
                unadjusted,
                2000,
                chains,
                jax.sharding.Mesh(jax.devices()[:1], ("chains",)),
                jax.random.key(seed),
                all_chains_info=watch,
            )[-1]

    return run


def _compiled_shard_map(*arguments, **options):
    """Compiled, LAPS gives the same numbers much sooner. Unchecked, a density may hold a `scan`."""
    return jax.jit(jax.shard_map(*arguments, **options | {"check_vma": False}))


SAMPLERS = {
    OURS: ours,
    "meads": meads,
    "laps": late_adjusted,
    "chees": functools.partial(chees, steps=120),
}


def run_case(posterior, sampler, seed, most):
    start_jax(OURS, x64=True)
    logging.disable(logging.ERROR)  # JAX logs the exception that stops a loop
    bias, run = _prepared(posterior, sampler)
    bias.reset(most)
    try:
        starts = bias.flat.starts(256 if posterior in catalogue.COSTLY else 1024, seed)
        jax.block_until_ready(run(starts, seed))
    except Exception:
        if not bias.is_over:
            raise
    gradients = bias.gradients if bias.is_low else most
    return {"outcome": "right", "gradients": gradients, "bound": not bias.is_low}


@functools.lru_cache(maxsize=1)
def _prepared(posterior, sampler):
    bias = Bias(Flat(catalogue.POSTERIORS[posterior]()))
    return bias, SAMPLERS[sampler](bias)


def run_all(results, options, posterior):
    with Worker() as worker:
        for sampler in options.samplers:
            others = [
                run for run in results.where(posterior=posterior) if run["sampler"] != sampler
            ]
            our_best, best_peer, _ = contest(others, GRADIENTS)
            most = options.most
            if sampler != OURS:
                most = min(most, 5 * our_best["value"]) if our_best else most
                most = min(most, best_peer["value"] + 1) if best_peer else most
            results.add_seeds(
                {"posterior": posterior, "sampler": sampler},
                options.seeds,
                lambda case, most=most: worker.call(run_case, case | {"most": most}, 600),
            )


def main():
    parser = option_parser(
        __doc__,
        "bias",
        posteriors=(catalogue.POSTERIORS, catalogue.TIMED),
        samplers=(SAMPLERS, SAMPLERS),
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--most", type=int, default=1000, help="gradients a chain")
    options = parser.parse_args()
    results = Results(options.output)
    for posterior in [] if options.report else options.posteriors:
        run_all(results, options, posterior)
    print(compare(results, "posterior", catalogue.GROUPS, [GRADIENTS]))


if __name__ == "__main__":
    main()
