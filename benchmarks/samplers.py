"""mcmcjax and its peers behind one interface, on the same density from the same starts.

A sampler is `run(starts, seed) -> Draws`, where `starts` holds flat unconstrained points.
"""

import functools
import importlib
import time
import warnings

import jax
import numpy as np

import mcmcjax as mj
from benchmarks import peers
from benchmarks.catalogue import COSTLY
from mcmcjax.core.layout import Layout

OURS = "mcmcjax"
CPU_DEVICES = 4
# name -> (chains, configuration, whether it shares its chains among CPU devices)
PEERS = {
    "numpyro_diag": (4, peers.numpyro_nuts, True),
    "numpyro_dense": (4, functools.partial(peers.numpyro_nuts, dense=True), True),
    "nutpie_diag": (4, functools.partial(peers.nutpie_nuts, adaptation="diag"), False),
    "nutpie_low_rank": (4, functools.partial(peers.nutpie_nuts, adaptation="low_rank"), False),
    "blackjax_chees": (128, peers.blackjax_chees, False),
    "blackjax_auto": (8, peers.blackjax_auto, True),
}
# NumPyro runs out of memory on these with more than one device.
ONE_DEVICE = {"irt", "irt_2pl"}
# Where gradients are costly, a long warm-up or many chains would only delay a peer's first draws.
MOST_COSTLY_CHAINS = 16
SHORTER = {
    "numpyro_diag": {"warmup": 400, "draws": 800},
    "numpyro_dense": {"warmup": 400, "draws": 800},
    "blackjax_chees": {"draws": 400},
    "blackjax_auto": {"warmup": 400, "draws": 400},
}


@functools.cache
def start_jax(sampler, x64):
    """Do, once in a process and before any clock, the start-up that every sampler needs."""
    jax.config.update("jax_enable_x64", x64)
    jax.config.update("jax_enable_compilation_cache", False)
    if sampler in PEERS and PEERS[sampler][2]:
        jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    if sampler.startswith("nutpie"):
        # nutpie waits for each gradient, so handing the work to another thread only costs time.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.default_backend() != "cpu":
        # TF32 would give the peers another density than ours. A CPU has full precision anyway, and
        # there this setting makes matrix-vector products several times slower.
        jax.config.update("jax_default_matmul_precision", "highest")
    importlib.import_module("scipy.linalg")  # JAX imports it on its first factorisation
    jax.jit(lambda x: x + 1)(0.0).block_until_ready()


class Flat:
    """A posterior as a density of one unconstrained vector, with its data as constants."""

    def __init__(self, posterior):
        self.posterior = posterior
        self._target = mj.Target(posterior.log_density, posterior.data, posterior.constraints)
        self._layout = Layout.of(self._target.unconstrain(jax.tree.map(np.asarray, posterior.init)))
        # Under `jit` the density is traced once, however often a peer calls it.
        self.log_density = jax.jit(lambda x: self._target(self._layout.unravel(x)))

    def starts(self, chains, seed):
        """Points uniform in (-2, 2). Fewer chains get the first of the same points."""
        return np.random.default_rng(seed).uniform(-2, 2, (chains, self._layout.size))

    def ours(self, **options):
        """Given no starts, it is the default call, whose own starts are from the same law."""

        def run(starts, seed):
            given = {} if starts is None else {"starts": self.parameters(starts)}
            with warnings.catch_warnings():
                # With `draws=` a short run is warned of; here the reference is the judge.
                warnings.simplefilter("ignore", mj.SamplingWarning)
                fit = self.posterior.sample(seed=seed, progress=False, **given, **options)
            gradients, seconds = fit.cost.sampling_gradients, fit.cost.sampling_seconds
            return peers.Draws(fit.draws, fit.stats.get("n_steps"), gradients, seconds)

        return run

    def peer(self, configuration, **options):
        return configuration(self.log_density, **options)

    def named_peer(self, sampler, posterior_name):
        """One of `PEERS`, and its number of chains."""
        chains, configuration, shares = PEERS[sampler]
        options = {"devices": 1 if posterior_name in ONE_DEVICE else CPU_DEVICES} if shares else {}
        if posterior_name in COSTLY:
            chains, options = min(chains, MOST_COSTLY_CHAINS), options | SHORTER.get(sampler, {})
        return self.peer(configuration, **options), chains

    def measure(self, run, starts, seed):
        """A run's outcome, costs and reported quantities. Only `run` is on the clock."""
        began = time.perf_counter()
        try:
            draws = run(starts, seed)
        except mj.SamplingError as error:
            return {"outcome": "raised", "message": str(error)}
        seconds = time.perf_counter() - began
        is_flat = isinstance(draws.values, np.ndarray)  # a peer's draws are constrained for free
        with np.errstate(all="ignore"):
            parameters = self.parameters(draws.values) if is_flat else draws.values
            reported = self.posterior.reported(parameters)
            verdict = judge(self.posterior, reported)
        return verdict | {
            "seconds": seconds,
            "sampling_seconds": draws.seconds,
            "gradients": draws.gradients,
            "useful_gradients": None if draws.n_steps is None else int(draws.n_steps.sum()),
            "reported": reported,
        }

    def parameters(self, flat):
        return self._target.constrain(self._layout.unravel(flat))


def judge(posterior, reported):
    mean_error, sd_error = posterior.errors(reported)
    outcome = "right" if posterior.is_right(reported) else "wrong"
    return {"outcome": outcome, "mean_error": mean_error, "sd_error": sd_error}
