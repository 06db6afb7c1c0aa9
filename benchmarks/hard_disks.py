"""Hard disks: trial moves per second beside compiled loops, and whether the error bars are honest.

python -m benchmarks.hard_disks speed      # needs numba, and Linux to pin the cores
python -m benchmarks.hard_disks coverage
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import numba
import numpy as np
import scipy.stats

import mcmcjax as mj
from benchmarks.results import markdown
from mcmcjax.examples import hard_disks
from mcmcjax.examples.hard_disks import box, published, replicas

TIMED_FRACTIONS = 0.3, 0.5, 0.7
CYCLES, REPEATS = 64, 7  # of each replica; a single chain makes as many moves as a group of them


@numba.njit(fastmath=True, inline="always")
def overlap(dx, dy, diameter):
    return (dx - np.rint(dx)) ** 2 + (dy - np.rint(dy)) ** 2 < diameter**2


@numba.njit(fastmath=True, inline="always")
def shifted(x, step, rng):
    x += step * (2 * rng.random() - 1)
    return x - np.floor(x)


@numba.njit(fastmath=True)
def plain_loop(x, y, diameter, step, cycles, rng):
    """The textbook program: test the other disks in turn, and stop at the first overlap."""
    accepted = 0
    for _ in range(cycles):
        for i in range(len(x)):
            new_x, new_y = shifted(x[i], step, rng), shifted(y[i], step, rng)
            for j in range(len(x)):
                if overlap(x[j] - new_x, y[j] - new_y, diameter) and j != i:
                    break
            else:
                x[i], y[i] = new_x, new_y
                accepted += 1
    return accepted / (cycles * len(x))


@numba.njit(fastmath=True)
def vectorised_loop(x, y, diameter, step, cycles, rng):
    """Not plain: float32 and no branch, so that the compiler tests eight disks at once."""
    accepted, diameter = 0, np.float32(diameter)
    for _ in range(cycles):
        for i in range(len(x)):
            old = x[i], y[i]
            x[i], y[i] = shifted(x[i], step, rng), shifted(y[i], step, rng)
            new_x, new_y, count = x[i], y[i], np.float32(0)
            for j in range(len(x)):
                count += np.float32(overlap(x[j] - new_x, y[j] - new_y, diameter))
            if count > 1:
                x[i], y[i] = old
            accepted += count == 1
    return accepted / (cycles * len(x))


def contenders(packing_fraction, cores):
    """By name, a function that makes the same number of moves a core, at the same step size."""
    target, key = hard_disks.target(packing_fraction), jax.random.key(0)
    starts = hard_disks.lattice(replicas.GROUP_SIZE)
    kernel, states = mj.warmup(key, hard_disks.Sweep(), target, starts, replicas.TUNING_CYCLES)
    copies = hard_disks.Replicas(packing_fraction, cores * replicas.GROUP_SIZE, seed=0)

    def group(key):
        return float(mj.run(key, kernel, target, states, CYCLES)[2]["acceptance_rate"].mean())

    def groups():
        with ThreadPoolExecutor(cores) as pool:
            return statistics.mean(pool.map(group, jax.random.split(key, cores)))

    def measuring():
        copies.run(CYCLES)

    def single_chain(loop, dtype):
        x, y = np.array(states.position[0].T, dtype, order="C")
        diameter, rng = hard_disks.diameter_at(packing_fraction), np.random.default_rng(0)
        return lambda: loop(x, y, diameter, float(kernel.step_size), CYCLES * len(starts), rng)

    loops = {
        "numba, plain": single_chain(plain_loop, np.float64),
        "numba, vectorised": single_chain(vectorised_loop, np.float32),
    }
    ours = {"Sweep": groups, "Sweep, with measurements": measuring}
    return loops | ours if cores == 1 else ours


def time_on(cores):
    """Rows of (η, program, cores, acceptance, moves per second). The programs take turns."""
    rows, moves = [], cores * replicas.GROUP_SIZE * CYCLES * box.DISKS
    for fraction in TIMED_FRACTIONS:
        programs = contenders(fraction, cores)
        acceptance = {name: program() for name, program in programs.items()}  # compiles
        seconds = {name: [] for name in programs}
        for name in [*programs] * REPEATS:
            start = time.perf_counter()
            programs[name]()
            seconds[name].append(time.perf_counter() - start)
        rows += [
            (fraction, name, cores, acceptance[name], moves / statistics.median(seconds[name]))
            for name in programs
        ]
    return rows


def speed(_):
    rows, available = [], sorted(os.sched_getaffinity(0))
    for cores in sorted({1, len(available)}):
        # A new process inherits the pinning, and so do all the threads that it starts.
        os.sched_setaffinity(0, available[:cores])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows += pool.submit(time_on, cores).result()
    plain = {row[0]: row[-1] for row in rows if row[1] == "numba, plain"}
    headings = "η", "program", "cores", "acceptance", "million moves/s", "against plain"
    rows.sort(key=lambda row: row[0])
    print(markdown(headings, [(*r[:-1], r[-1] / 1e6, r[-1] / plain[r[0]]) for r in rows]))


def coverage(options):
    fractions = [fraction for fraction in published.EQUILIBRIUM if fraction <= 0.6]
    exact = np.array([published.EQUILIBRIUM[fraction] for fraction in fractions])
    runs = [
        hard_disks.equation_of_state(fractions, seed=seed, replicas=options.replicas)
        for seed in range(options.seeds)
    ]
    estimators = {
        "pair counts": [(run.compressibility, run.error) for run in runs],
        "least gap": [(run.gap_compressibility, run.gap_error) for run in runs],
    }
    rows, width = [], scipy.stats.t.ppf(0.975, options.replicas - 1)
    for name, results in estimators.items():
        for fraction, z, (values, errors) in zip(
            fractions, exact, np.transpose(results), strict=True
        ):
            off = 100 * (values / z - 1)
            bias = f"{off.mean():+.3f} ± {scipy.stats.sem(off):.3f}"
            spread = values.std(ddof=1) / np.sqrt(np.mean(errors**2))
            covered = f"{np.sum(np.abs(values - z) < width * errors)}/{len(runs)}"
            rows.append((name, fraction, bias, 100 * errors.mean() / z, spread, covered))
    headings = "estimator", "η", "bias, %", "error bar, %", "spread / error bar", "95% covers"
    print(markdown(headings, rows))
    print(f"Not equilibrated: {sum(np.sum(~run.equilibrated) for run in runs)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    studies = {"speed": speed, "coverage": coverage}
    parser.add_argument("study", choices=studies)
    parser.add_argument("--seeds", type=int, default=30, help="for coverage")
    parser.add_argument("--replicas", type=int, default=32, help="for coverage")
    options = parser.parse_args()
    studies[options.study](options)
