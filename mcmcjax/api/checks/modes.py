"""Chains that each mix well, but in separate places."""

import numpy as np

from mcmcjax.api.describe import listing
from mcmcjax.api.problems import Problem

_LEAST_GAP = 3.0  # in standard deviations within a chain


def find_modes(names: list[str], means: np.ndarray, spreads: np.ndarray) -> Problem | None:
    """Name the modes, if the chains fall into clear groups.

    Means and spreads have axes (chain, half, quantity): a chain must show the same in both halves.
    """
    chains = len(means)
    if chains < 2 or not spreads.any(-1).all():
        return None
    features = np.concatenate([means / np.median(spreads, (0, 1)), 2 * np.log(spreads)], -1)
    features = features[..., np.isfinite(features).all((0, 1))]
    if not features.size:
        return None
    centres = features.mean(1)
    wobble = np.linalg.norm(features[:, 0] - features[:, 1], axis=-1)
    if wobble.max() > _LEAST_GAP / 3:
        return None

    groups, unassigned = [], np.ones(chains, bool)
    while unassigned.any():
        distance = np.linalg.norm(centres - centres[unassigned.argmax()], axis=-1)
        groups.append(unassigned & (distance < _LEAST_GAP))
        unassigned &= ~groups[-1]
    if len(groups) < 2:
        return None

    def place(group: np.ndarray) -> str:
        mean, sd = means[group].mean((0, 1)), spreads[group].mean((0, 1))
        values = (f"{n}={m:.4g}±{s:.2g}" for n, m, s in zip(names[:3], mean, sd, strict=False))
        return f"{group.sum()} around ({', '.join(values)})"

    return Problem(
        "multimodal",
        f"The chains sit in {len(groups)} separate modes and do not cross, so the modes' weights "
        f"are unknown: {listing([place(group) for group in groups])}.",
        "Leave `kernel` out, or use kernel=mj.Tempering(), to cross between them. If they only "
        "swap labels, order the parameters with mj.constraints.ordered; if they mirror a scale, "
        "declare it mj.constraints.positive.",
    )
