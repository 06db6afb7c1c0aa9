"""Kernel launches and waits for the host on an NVIDIA H100, beside BlackJAX. It needs no GPU.

    pip install "jax[cuda13]" && JAX_PLATFORMS=cpu python -m benchmarks.launches

XLA's GPU compiler builds `mj.run` for 2,048 chains, and BlackJAX's step under `vmap` and `scan`.
Nothing runs. The launches of each loop are multiplied by its trips, and divided by the transitions.
The host waits once for each conditional, and in each pass of a loop whose trip count is unknown.
"""

import dataclasses
import functools
import re

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import mcmcjax as mj
from benchmarks.results import markdown

CHAINS, TRANSITIONS, LEAPFROG_STEPS = 2048, 512, 8
# The card's figures, in the text form of XLA's GpuTargetConfigProto.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
_TARGET = (
    f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in _DEVICE.items())}}} "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info {major: 9 minor: 7} runtime_version {major: 13}"
)
_LAUNCHING = ("fusion", "custom-call", "copy", "sort")


@dataclasses.dataclass
class Count:
    launches: float = 0
    waits: float = 0


def count(function, *arguments):
    """What a transition costs. A loop of unknown length counts as one pass."""
    (card,) = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET, topology="1x1x1"
    ).devices
    on_card = jax.sharding.make_single_device_sharding(card)
    forms = jax.tree.map(
        lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=on_card), arguments
    )
    text = jax.jit(function).lower(*forms).compile({"xla_gpu_autotune_level": 0}).as_text()

    computations, total = {}, Count()
    for line in text.splitlines():
        if heading := re.match(r"(ENTRY|%[\w.-]+) .*\{$", line):
            instructions = computations[heading[1]] = []
        elif computations and (operation := re.search(r" = .*? ([a-z][a-z-]*)\(", line)):
            instructions.append((operation[1], line))

    def visit(name, times):
        for operation, line in computations[name]:
            total.launches += times * (operation in _LAUNCHING)
            inner, trips = [], re.search(r'known_trip_count":\{"n":"(\d+)', line)
            if operation == "while":
                inner = re.findall(r"body=(%[\w.-]+)", line)
                inner += [] if trips else re.findall(r"condition=(%[\w.-]+)", line)
            elif operation in ("call", "conditional"):
                inner = [
                    n for n in re.findall(r"%[\w.-]+", line.split("),", 1)[1]) if n in computations
                ]
            total.waits += times * (
                operation == "conditional" or (operation == "while" and not trips)
            )
            for each in inner:
                visit(each, times * (int(trips[1]) if trips else 1))

    visit("ENTRY", 1 / TRANSITIONS)
    return total


def densities():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 0.3, (500, 12)).astype(np.float32)
    y = rng.poisson(np.exp(x.sum(1) / 3)).astype(np.float32)

    def hierarchical(p):
        theta = p[0] + jnp.exp(p[1]) * p[2:]
        return -(p**2).sum() / 2 - ((y[:8] - theta) ** 2).sum() / 8

    def logistic(b):
        return ((y > 0) * (x @ b) - jnp.logaddexp(0, x @ b)).sum() - b @ b / 2

    def poisson(b):
        return (y * (x @ b) - jnp.exp(x @ b)).sum() - b @ b / 2

    return {
        "Hierarchical normal": (hierarchical, 10),
        "Logistic": (logistic, 12),
        "Poisson": (poisson, 12),
    }


def ours(kernel, density, starts):
    states = jax.eval_shape(lambda x: mj.warmup(None, kernel, density, x, 0)[1], starts)
    run = functools.partial(mj.run, target=density, steps=TRANSITIONS)
    return count(
        lambda key, kernel, states: run(key, kernel, states=states),
        jax.random.key(0),
        jax.tree.map(jnp.asarray, kernel),
        states,
    )


def theirs(algorithm, starts):
    def transition(states, key):
        states, info = jax.vmap(algorithm.step)(jax.random.split(key, CHAINS), states)
        return states, (states.position, info.acceptance_rate)

    def run(key, states):
        return jax.lax.scan(transition, states, jax.random.split(key, TRANSITIONS))

    return count(run, jax.random.key(0), jax.eval_shape(jax.vmap(algorithm.init), starts))


def main():
    rows, ratios = [], []
    for name, (density, size) in densities().items():
        starts = np.random.default_rng(0).uniform(-2, 2, (CHAINS, size)).astype(np.float32)
        pairs = [
            (
                mj.RandomWalk(step_size=0.1),
                blackjax.additive_step_random_walk.normal_random_walk(density, 0.1),
            ),
            (mj.MALA(step_size=0.1), blackjax.mala(density, 0.005)),
            (
                mj.HMC(step_size=0.1, num_steps=LEAPFROG_STEPS),
                blackjax.hmc(density, 0.1, jnp.ones(size), LEAPFROG_STEPS),
            ),
        ]
        for kernel, algorithm in pairs:
            own, other = ours(kernel, density, starts), theirs(algorithm, starts)
            ratios.append(own.launches / other.launches)
            rows.append(
                [
                    name,
                    type(kernel).__name__,
                    own.launches,
                    other.launches,
                    ratios[-1],
                    own.waits,
                    other.waits,
                ]
            )
        tuned, _ = mj.warmup(jax.random.key(0), None, density, starts[:64], 300)
        own = ours(tuned, density, starts)
        rows.append(
            [
                name,
                f"automatic, {tuned.static_steps} steps",
                own.launches,
                None,
                None,
                own.waits,
                None,
            ]
        )
    print(
        markdown(
            ["Density", "Kernel", "Launches", "BlackJAX's", "Ratio", "Waits", "BlackJAX's waits"],
            rows,
        )
    )
    mean = np.exp(np.log(ratios).mean())
    print(f"\nRatio: {mean:.2f} in geometric mean, {max(ratios):.2f} at worst.")


if __name__ == "__main__":
    main()
