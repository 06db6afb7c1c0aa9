"""What makes two calls the same run, so that only the same call resumes a store."""

from typing import Any

from mcmcjax.api.model import Model
from mcmcjax.api.settings import Settings
from mcmcjax.api.starts import Starts
from mcmcjax.api.storage import plain_seed, release
from mcmcjax.core.layout import Layout
from mcmcjax.tracing.entries import entries
from mcmcjax.tracing.fingerprint import digest


def identity(model: Model, starts: Starts, settings: Settings) -> dict[str, Any]:
    """Plain values by the name of the argument. Functions count by their traced programs."""
    position = model.source.position
    return {
        "release": release(),
        **model.digests(),
        "data": digest([array for _, array in entries(model.target)]),
        "starts": digest((f"{starts.disperse}{Layout.of(position).labels()}", starts.positions)),
        "chains": starts.count,
        "seed": plain_seed(settings.seed),
        "dtype": model.dtype.name,
        **{name: getattr(settings, name) for name in ("warmup", "thin", "keep", "reparameterize")},
        **settings.length._asdict(),
    }
