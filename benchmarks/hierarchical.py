"""Hierarchical posteriors as they were written, beside NumPyro, nutpie and BlackJAX.

    python -m benchmarks.hierarchical

The method is that of benchmarks/posteriors.py, with two changes that favour the peers: their
figures count whether or not they were right, and their divergences are ignored. We also run each
model's non-centred form.

The reference is a long run of NumPyro's NUTS on that form, which is kept beside --output.
`ovarian` and `traffic` have none, so only our verdict is reported.
"""

import dataclasses
import pickle
import statistics
import time

import jax
import numpy as np

import mcmcjax as mj
from benchmarks import ess, multilevel
from benchmarks.results import Results, cell, markdown, option_parser
from benchmarks.samplers import OURS, PEERS, Flat, start_jax
from benchmarks.worker import in_fresh_process

NON_CENTRED = f"{OURS}_non_centred"
SAMPLERS = [OURS, NON_CENTRED, *PEERS]
SCALES = {"s", "s_a", "s_b", "tau"}
TARGET_ESS, REFERENCE_DRAWS = 1000, {"election": 1500, "irt_2pl": 3000}


def reference_draws(posterior):
    from numpyro.infer import MCMC, NUTS

    start_jax(OURS, x64=True)
    flat = Flat(multilevel.non_centred(posterior))
    kernel = NUTS(
        potential_fn=lambda x: -flat.log_density(x), dense_mass=True, target_accept_prob=0.95
    )
    draws = REFERENCE_DRAWS.get(posterior, 10_000)
    run = MCMC(
        kernel,
        num_warmup=1000,
        num_samples=draws,
        num_chains=2,
        chain_method="sequential",
        progress_bar=False,
    )
    run.run(jax.random.key(0), init_params=flat.starts(2, 0) / 20)
    parameters = flat.parameters(run.get_samples(group_by_chain=True))
    values = jax.vmap(jax.vmap(lambda p: flat.posterior.derive(p, None)))(parameters)
    return {
        "draws": jax.device_get(values),
        "divergences": int(run.get_extra_fields()["diverging"].sum()),
    }


def reference(posterior, folder):
    if not (path := folder / f"reference_{posterior}.pickle").exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            pickle.dumps(in_fresh_process(reference_draws, {"posterior": posterior}, 3600))
        )
    return pickle.loads(path.read_bytes())


def run_case(posterior, sampler, seed, moments):
    start_jax(sampler, x64=True)
    written = multilevel.POSTERIORS[posterior]()
    form = multilevel.non_centred(posterior) if sampler == NON_CENTRED else written
    flat = Flat(dataclasses.replace(form, reference=moments))
    if sampler in PEERS:
        run, chains = flat.named_peer(sampler, posterior)
        return flat.measure(run, flat.starts(chains, seed), seed)
    fits, sample = [], flat.posterior.sample
    flat.posterior.sample = lambda **options: fits.append(sample(**options)) or fits[0]
    result = flat.measure(flat.ours(), None, seed)
    for fit in fits:
        result["all_gradients"] = fit.cost.warmup_gradients + fit.cost.sampling_gradients
        result["divergences"] = int(fit.stats["diverging"].sum())
    return result


def measure(case, known, timeout):
    moments = {name: (v.mean((0, 1)), v.std((0, 1))) for name, v in known.items()}
    result = in_fresh_process(run_case, case | {"moments": moments}, timeout)
    if "reported" in result:
        below = [
            (result["reported"][name] < np.quantile(known[name], 0.05, axis=(0, 1))).mean((0, 1))
            for name in SCALES & known.keys()
        ]
        result = ess.with_rates(result, ess.by_arviz) | {"tail_shares": np.hstack(below).tolist()}
        scale = max(TARGET_ESS / result["ess"], 0 if case["sampler"] in PEERS else 1)
        result["cold_seconds"] = result["seconds"] + (scale - 1) * result["sampling_seconds"]
    return result


def verdict(posterior, seed, seconds):
    model, began = multilevel.POSTERIORS[posterior](), time.perf_counter()
    try:
        fit = model.sample(seed=seed, max_seconds=seconds, progress=False)
    except mj.SamplingError as error:
        fit = error.fit
    outcome = ", ".join(problem.kind for problem in fit.problems) or "converged"
    return {"outcome": outcome, "seconds": time.perf_counter() - began, "headline": str(fit)}


def row(results, posterior):
    def median(sampler, field):
        runs = [
            run for run in results.where(posterior=posterior, sampler=sampler) if run.get(field)
        ]
        return statistics.median(run[field] for run in runs) if runs else None

    ours = results.where(posterior=posterior, sampler=OURS)
    shares = [share for run in ours for share in run.get("tail_shares", ())]
    cells = [posterior, ", ".join(run["outcome"] for run in ours)]
    cells += [
        shares and f"{min(shares):.1%} to {max(shares):.1%}",
        median(OURS, "divergences") or 0,
    ]
    for field, best in ("ess_per_gradient", max), ("ess_per_second", max), ("cold_seconds", min):
        figures = [(value, peer) for peer in PEERS if (value := median(peer, field))]
        own, (value, peer) = median(OURS, field), best(figures, default=(None, None))
        lead = own and value and f"{cell(own / value if best is max else value / own)}×"
        cells += [own, value and f"{cell(value)} {peer}", lead]
    return [*cells, median(OURS, "all_gradients"), median(NON_CENTRED, "all_gradients")]


def main():
    names = multilevel.POSTERIORS
    parser = option_parser(
        __doc__, "hierarchical", posteriors=(names, names), samplers=(SAMPLERS, SAMPLERS)
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each process")
    options = parser.parse_args()
    results = Results(options.output)
    for posterior in [] if options.report else options.posteriors:
        if posterior not in multilevel.HAVE_TWO_FORMS:
            case = {"posterior": posterior, "sampler": OURS, "seed": options.seeds[0]}
            results.add(case, verdict(posterior, case["seed"], options.timeout))
            continue
        known = reference(posterior, options.output.parent)["draws"]
        for sampler in options.samplers:
            case = {"posterior": posterior, "sampler": sampler}
            results.add_seeds(
                case, options.seeds, lambda case, known=known: measure(case, known, options.timeout)
            )
    headings = ["Posterior", "Outcomes", "Below the scales' 5% quantiles", "Divergences"]
    for measure in "ESS a gradient", "ESS a second", "Cold seconds":
        headings += [measure, "Best peer", "Lead"]
    headings += ["Gradients", "Non-centred"]
    print(
        markdown(headings, [row(results, name) for name in names if results.where(posterior=name)])
    )


if __name__ == "__main__":
    main()
