"""The posteriors of the benchmarks, by name and in the groups that are reported apart."""

from benchmarks import held_out, models, simulated

POSTERIORS = models.POSTERIORS | simulated.POSTERIORS | held_out.POSTERIORS
GROUPS = {
    "Real": [build.__name__ for build in models.TWELVE],
    "Held out": list(held_out.POSTERIORS),
}
TIMED = [name for names in GROUPS.values() for name in names]
# A gradient of these takes tens of microseconds or more, even in a batch.
COSTLY = {"diamonds", "irt", "volatility", "poisson_gamma", "tall_logistic", "irt_2pl", "election"}
