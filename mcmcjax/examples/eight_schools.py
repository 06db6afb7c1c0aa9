"""Coaching effects in eight schools (Rubin 1981): `python -m mcmcjax.examples.eight_schools`."""

from typing import Any

from jax.scipy.stats import cauchy, norm

import mcmcjax as mj

DATA = {"effect": [28, 8, -3, 7, -1, 1, 18, 12], "error": [15, 10, 16, 11, 9, 11, 10, 18]}


def log_density(p: dict[str, Any], data: dict[str, Any]) -> Any:
    """Each school's effect is mu + tau·z, which samples more easily than the effect itself."""
    prior = norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["tau"], 0, 5) + norm.logpdf(p["z"]).sum()
    return prior + norm.logpdf(data["effect"], p["mu"] + p["tau"] * p["z"], data["error"]).sum()


def main() -> None:
    init = {"mu": 0, "tau": 1, "z": [0] * 8}
    fit = mj.sample(log_density, init, data=DATA, constraints={"tau": mj.constraints.positive})
    print(fit.summary())


if __name__ == "__main__":
    main()
