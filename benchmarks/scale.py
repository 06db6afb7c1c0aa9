"""Memory and time as chains, dimensions, rows and refits grow, and runs that are killed.

    python -m benchmarks.scale [memory growth rows refits kills ctrl_c]

Each run has a fresh process, and memory is its peak resident size.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import tempfile
import threading
import time
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import psutil
from scipy.special import expit

import mcmcjax as mj
from benchmarks.results import markdown
from benchmarks.worker import in_fresh_process
from mcmcjax.api import storage

warnings.simplefilter("ignore", mj.SamplingWarning)  # fixed lengths here are too short to judge


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def table(function, cases):
    rows = [case | in_fresh_process(function, case, timeout=900) for case in cases]
    print(markdown(list(rows[0]), [row.values() for row in rows]), end="\n\n", flush=True)


def gaussian(chains, dimension, draws):
    target = mj.targets.IllConditionedGaussian(dimension, smallest=0.5, largest=2)
    options = {"chains": chains, "draws": draws, "keep": "moments", "seed": 1}
    cost = mj.sample(target, np.zeros(dimension), **options).cost
    seconds = cost.sampling_seconds / cost.sampling_gradients / dimension
    return {"peak GB": peak_gigabytes(), "ns a coordinate and gradient": 1e9 * seconds}


def memory():
    table(gaussian, [{"chains": 16_384, "dimension": 100, "draws": draws} for draws in (20, 200)])


def growth():
    sizes = (1024, 100), (4096, 100), (16, 1000), (16, 10_000), (16, 100_000)
    table(gaussian, [{"chains": chains, "dimension": d, "draws": 30} for chains, d in sizes])


def logistic(beta, data):
    logits = data["x"] @ beta
    return (data["y"] * logits - jnp.logaddexp(0, logits)).sum() - (beta**2).sum() / 2


def logistic_data(rows, seed, columns=5):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    return {"x": x, "y": 1.0 * (rng.random(rows) < expit(x @ np.linspace(-1, 1, columns)))}


def regression(rows):
    """With this many rows the posterior is normal about its mode, which Newton's method finds."""
    data, began = logistic_data(rows, seed=0), time.perf_counter()
    fit = mj.sample(logistic, np.zeros(5), data=data, chains=64, warmup=60, draws=12, seed=1)
    seconds, (x, y), mode = time.perf_counter() - began, data.values(), np.zeros(5)
    for _ in range(12):
        p = expit(x @ mode)
        covariance = np.linalg.inv((x.T * (p * (1 - p))) @ x + np.eye(5))
        mode += covariance @ (x.T @ (y - p) - mode)
    z = (fit.draws - mode) / np.diag(covariance) ** 0.5
    return {
        "peak GB": peak_gigabytes(),
        "compile s": fit.cost.compile_seconds,
        "total s": seconds,
        "mean error, in sd": np.abs(z.mean((0, 1))).max(),
        "sd error": np.abs(z.std((0, 1)) - 1).max(),
    }


def rows():
    table(regression, [{"rows": 1000}, {"rows": 1_000_000}])


def refit(count):
    sizes = {}
    for index in range(1, count + 1):
        mj.sample(logistic, np.zeros(5), data=logistic_data(200, index), seed=index)
        if index in (20, count):
            sizes[f"MB after {index}"] = psutil.Process().memory_info().rss / 1e6
    return sizes


def refits():
    table(refit, [{"count": 200}])


def stored_run(path=None, seconds=0.0):
    # By default a checkpoint follows every block, so that most kills land in the middle of a write.
    storage.CHECKPOINT_SECONDS, storage.MOST_SHARE_OF_TIME = seconds, 100.0
    data = logistic_data(200, seed=0)
    return mj.sample(logistic, np.zeros(5), data=data, warmup=1500, draws=1500, seed=1, store=path)


def kills(count=20):
    """Kill a fresh run at a random moment, resume it, and compare it with an unbroken one."""
    rng, whole, phases = np.random.default_rng(0), stored_run(), []
    with tempfile.TemporaryDirectory() as root:
        stored_run(Path(root, "whole"))
        last = latest_checkpoint(Path(root, "whole"))
        for index in range(count):
            path, moment = Path(root, str(index)), rng.integers(1, last - 1)
            process = multiprocessing.get_context("spawn").Process(target=stored_run, args=[path])
            process.start()
            while process.is_alive() and latest_checkpoint(path) < moment:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
            process.join()
            phases.append("sampling" if mj.load(path).draws.shape[1] else "warm-up")
            np.testing.assert_array_equal(stored_run(path, seconds=1.0).draws, whole.draws)
    counts = ", ".join(f"{phases.count(phase)} in {phase}" for phase in sorted(set(phases)))
    print(f"{count} kills ({counts}): all resumed to identical draws.\n")


def latest_checkpoint(path):
    return max((int(file.stem) for file in path.glob("checkpoints/*.npz")), default=0)


def interrupted(rows, after):
    pressed = []

    def press():
        pressed.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(after, press).start()
    try:
        mj.sample(logistic, np.zeros(5), data=logistic_data(rows, 0), draws=10**6, seed=1)
    except mj.Interrupted as stop:
        return {"seconds to stop": time.perf_counter() - pressed[0], "kept": stop.fit.headline}


def ctrl_c():
    table(interrupted, [{"rows": 1000, "after": 4}, {"rows": 100_000, "after": 15}])


def main():
    parts = {part.__name__: part for part in (memory, growth, rows, refits, kills, ctrl_c)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
