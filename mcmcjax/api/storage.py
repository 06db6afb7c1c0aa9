"""A run in its store: checkpoints as it goes, resuming, and `load`."""

import contextlib
import copy
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.api.call import Call, KernelPart, plain_form
from mcmcjax.api.checkpoint import RECORDS, restore, snapshot
from mcmcjax.api.fit import Cost, Fit
from mcmcjax.api.sampler import Sampler
from mcmcjax.api.tuning import Tuning
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout, named_leaves
from mcmcjax.core.machine import as_on_the_first_process
from mcmcjax.core.noise import seed_of
from mcmcjax.core.version import VERSION
from mcmcjax.engine.annealing import Annealing
from mcmcjax.engine.swaps import Exchange
from mcmcjax.store import IDENTITY, Checkpoint, Codec, Store, StoreError
lazy from mcmcjax.api.saving import reopened

CHECKPOINT_SECONDS = 1.0
MOST_SHARE_OF_TIME = 0.05  # for writing checkpoints
CODEC = Codec(Annealing, Call, Cost, Exchange, KernelPart, Tuning, *RECORDS)
# The fields of a fit that are stored. With "form", "length" and "table", they are the format.
_REPORTED = (
    "problems",
    "rejections",
    "superchains",
    "tempering",
    "tuning",
    "cost",
    "headline",
    "axes",
)


class Storage:
    """The store of one call. Of several processes, all read it and the first writes it."""

    def __init__(self, path: Any) -> None:
        self._store = Store(path, CODEC)
        self._is_writer = jax.process_index() == 0
        self._identity: dict[str, Any] | None = None
        self._resumed: Checkpoint | None = None
        self._pending: Sampler | None = None
        self._due, self._length, self._is_finished = 0.0, 0, False

    def stored(self, setting: str) -> Any:
        """A setting of the run that is in the store, if there is one."""
        return (self._stored_identity() or {}).get(setting)

    def stored_seed(self) -> Any:
        seed = self.stored("seed")
        return np.array(seed, np.uint32) if isinstance(seed, list) else seed

    def resume(
        self, sampler: Sampler, identify: Callable[[], Any], held: contextlib.ExitStack
    ) -> bool:
        """Put a new run where the stored one stood, unless that has left its precision behind.

        The first call claims the store, for as long as `held` lasts.
        """
        if self._identity is None:
            # It is compared with one that has been through JSON.
            self._identity = json.loads(json.dumps(identify()))
            held.enter_context(self._claimed(self._identity))
        if self._resumed and np.dtype(self._resumed.state["dtype"]) > sampler.model.dtype:
            return False
        self._restore(sampler)
        return True

    @contextlib.contextmanager
    def _claimed(self, identity: dict[str, Any]) -> Iterator[None]:
        """Hold the store for a run, which must be the one in it, and read where that stood."""
        # Locking can add a file, which a path that is refused must not get.
        self._holds(identity)
        with self._store.locked() if self._is_writer else contextlib.nullcontext():
            if self._holds(identity):
                self._resumed = self._store.latest(check_resumable, with_state=True)
            elif self._is_writer:
                self._store.create(identity)
            yield

    def _holds(self, identity: dict[str, Any]) -> bool:
        """Whether the store has this run, as against none. Any other is refused."""
        stored = self._stored_identity()
        if stored is None:
            return False
        if stored["release"] != identity["release"]:
            raise StoreError(
                f"{self._store} was written by {stored['release']}, and this is "
                f"{identity['release']}. Resuming it needs the release that wrote it. "
                "mj.load reads it as it is. For a new run, choose another path."
            )
        if others := [key for key, value in identity.items() if stored.get(key, value) != value]:
            raise StoreError(
                f"{self._store} holds another run, which differs in {', '.join(others)}. "
                "Repeat that call to resume it, read it with mj.load, or choose another path."
            )
        if odd := sorted(stored.keys() ^ identity.keys()):
            raise self._store.damaged(IDENTITY, f"lacks, or should not have, {', '.join(odd)}")
        return True

    def _stored_identity(self) -> dict[str, Any] | None:
        """With the settings checked that a call takes from it."""
        match stored := self._store.identity():
            case None:
                return None
            case {"chains": int(chains), "seed": int()} if chains > 0:
                return stored
            case {"chains": int(chains), "seed": [int(high), int(low)]}:
                if chains > 0 and 0 <= high < 1 << 32 and 0 <= low < 1 << 32:
                    return stored
        raise self._store.damaged(IDENTITY, "has no valid seed and number of chains")

    @contextlib.contextmanager
    def continuing(self) -> Iterator[None]:
        """Hold the store for more draws, if it still ends where this one left it."""
        if not self._is_writer:
            yield
            return
        if self._stored_identity() != self._identity:
            raise StoreError(f"{self._store} no longer holds the run of this fit.")
        with self._store.locked():
            self._store.check_unchanged()
            self._store.repair(self._is_finished)
            yield

    def bookmark(self) -> Self:
        """A copy that remembers how far the store is now."""
        twin = copy.copy(self)
        twin._store, twin._pending, twin._resumed = copy.copy(self._store), None, None
        return twin

    def _restore(self, sampler: Sampler) -> None:
        checkpoint, self._resumed = self._resumed, None
        if checkpoint is None or checkpoint.state["dtype"] != sampler.model.dtype.name:
            return
        try:
            restore(sampler, checkpoint.state["run"], checkpoint.groups)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            name = self._store.checkpoint_name
            raise self._store.damaged(name, f"holds no state of this run ({error!r})") from error
        self._length, self._is_finished = sampler.record.length, sampler.status.stage == "done"
        if self._is_writer:
            with _keeping_draws(sampler):
                self._store.repair(self._is_finished)

    def offer(self, sampler: Sampler, urgent: bool = False) -> None:
        """Note a state that can be resumed from, and write it if that is due."""
        self._pending = sampler.copy()
        is_due = as_on_the_first_process(time.monotonic() >= self._due)
        # Draws that a retuning discarded must leave the store before new ones take their place.
        if urgent or is_due or sampler.record.length < self._length:
            self.flush()

    def flush(self) -> None:
        if (sampler := self._pending) is None:
            return
        began = time.monotonic()
        checkpoint = checkpoint_of(Fit.of(sampler))
        self._is_finished = sampler.status.stage == "done"
        if self._is_writer:
            with _keeping_draws(sampler):
                self._store.write(checkpoint, self._is_finished)
        self._pending, self._length, now = None, sampler.record.length, time.monotonic()
        self._due = now + max(CHECKPOINT_SECONDS, (now - began) / MOST_SHARE_OF_TIME)


def load(
    path: Any,
    target: Any = None,
    *,
    init: PyTree = None,
    kernel: Kernel | None = None,
    observe: Callable[[PyTree], PyTree] | None = None,
) -> Fit:
    """The fit in a store, finished or not. Neither this nor that fit writes to the store.

    Args:
        target: what was sampled, so that the fit can `extend` and `predict`: an imported model,
            `mj.Target(log_density, data, constraints)`, or a log density that needs neither.
        init: as given to `sample`, if it has named tuples or other classes of yours.
        kernel: as given to `sample`, if it holds code of yours. Only `extend` needs it.
        observe: as given to `sample`. Only `extend` needs it.
    """
    if target is None and not (init is None and kernel is None and observe is None):
        raise ValueError("init, kernel and observe are of use only with target.")
    store = Store(path, CODEC)
    identity = store.identity()
    # Only the release that wrote a sampler's state can read it.
    with_state = target is not None and identity is not None and identity["release"] == release()
    checkpoint = store.latest(_loaded, with_state) if identity else None
    if identity is None or checkpoint is None:
        raise StoreError(f"{store} holds no run.")
    store.warn_of_metadata()
    fit = _loaded(checkpoint)
    if target is None:
        return fit
    return reopened(fit, identity, checkpoint, target, init, kernel, observe)


def release() -> str:
    return f"mcmcjax {VERSION}, JAX {jax.__version__}"


def checkpoint_of(fit: Fit) -> Checkpoint:
    """A fit as it is stored, with the state of its sampler if it has one."""
    groups, state = {}, None
    if fit.draws is not None:
        groups = {"posterior": named_leaves(fit.draws), "sample_stats": fit.stats}
    if sampler := fit._sampler:
        call = Call.of(sampler.starts, sampler.model.source.kernel)
        state = {"dtype": sampler.model.dtype.name, "run": snapshot(sampler), "call": call}
    return Checkpoint(_report(fit), groups, state)


@contextlib.contextmanager
def _keeping_draws(sampler: Sampler) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        error.fit = Fit.of(sampler)
        raise


def check_resumable(checkpoint: Checkpoint) -> None:
    _loaded(checkpoint)
    match checkpoint.state:
        case {"dtype": "float32" | "float64", "run": dict()}:
            return
    raise ValueError("it holds no state of a sampler")


def _loaded(checkpoint: Checkpoint) -> Fit:
    report, groups = checkpoint.report, checkpoint.groups
    lengths = {array.shape[1] for arrays in groups.values() for array in arrays.values()}
    if (report["table"] is None or lengths) and (lengths or {0}) != {report["length"]}:
        raise ValueError("its index does not have the draws that it counts")
    indices, structure = jax.tree.flatten(report["form"])
    layout = Layout(structure, tuple(tuple(report["shapes"][index]) for index in indices))
    leaves = list(groups.get("posterior", {}).values())
    return Fit(
        draws=jax.tree.map(leaves.__getitem__, report["form"]) if groups else None,
        stats=groups.get("sample_stats", {}),
        seed=report["seed"],
        **{name: report[name] for name in _REPORTED},
        _layout=layout,
        _table=None if report["table"] is None else _reordered(report, indices),
        _length=report["length"],
        _has_variables=report.get("has_variables", True),
    )


def plain_seed(seed: Any) -> Any:
    """An int as it is, and a key as its two words."""
    return seed if isinstance(seed, int) else np.asarray(seed_of(seed)).tolist()


def _report(fit: Fit) -> dict[str, Any]:
    layout = fit._layout
    return {
        **{name: getattr(fit, name) for name in _REPORTED},
        "seed": fit.seed if isinstance(fit.seed, int) else np.uint32(plain_seed(fit.seed)),
        "form": plain_form(layout.structure.unflatten(range(len(layout.shapes)))),
        "shapes": layout.shapes,
        "length": fit._length,
        "table": fit._table,
        "has_variables": fit._has_variables,
    }


def _reordered(report: dict[str, Any], indices: list[int]) -> np.ndarray:
    """The table's quantities in the order of the plain form, whose dicts are sorted."""
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in report["shapes"]])
    pieces = np.split(report["table"], ends[:-1], axis=1)
    return np.concatenate([pieces[index] for index in indices], axis=1)
