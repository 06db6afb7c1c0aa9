"""The files of a store, and the order of writes that keeps it whole through a power cut."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

lazy import filelock

from mcmcjax.core import extras
from mcmcjax.store import arrays, disk
from mcmcjax.store.codec import Codec

FORMAT = 1
IDENTITY = "mcmcjax.json"
_LOCK, _CHECKPOINTS = "mcmcjax.lock", "checkpoints"


class StoreError(OSError, ValueError):
    """A store is refused, damaged or not writable. After a failed write, `fit` has the draws."""

    fit: Any = None


class Checkpoint(NamedTuple):
    """`report` and `groups` stay readable in later releases; `state` is for this one."""

    report: dict[str, Any]
    groups: arrays.Groups
    state: Any


class Store:
    """Writes draws, then the checkpoint that counts them, and only then removes older files."""

    def __init__(self, path: Any, codec: Codec) -> None:
        if not isinstance(path, str | os.PathLike) or not str(path):
            raise TypeError(f"store must be the path of a directory, got {path!r}.")
        if "://" in str(path):
            raise StoreError(f"store must be a local directory, not the address {path}.")
        extras.require("zarr", extra="store")
        self._root, self._codec = Path(path).expanduser().absolute(), codec
        self._number = 0  # of the checkpoint that was last read or written
        self._newest = 0  # the highest number on disk at that time, damaged or not
        self._index: arrays.Index = {}

    def __str__(self) -> str:
        return f"The store {self._root}"

    def damaged(self, name: str, how: str) -> StoreError:
        return StoreError(f"{self} is damaged: {name} {how}.")

    @property
    def checkpoint_name(self) -> str:
        """The file that was last read or written."""
        return _name(self._number)

    def identity(self) -> dict[str, Any] | None:
        """What identifies the stored run; None if there is no run yet, and nothing else either."""
        names = set(os.listdir(self._root)) if self._root.is_dir() else set()
        if IDENTITY not in names:
            marks = arrays.attributes(self._root) if arrays.METADATA in names else {}
            if "mcmcjax_format" in marks or names >= {_LOCK, _CHECKPOINTS}:
                raise self.damaged(IDENTITY, "is missing")
            if names - {_LOCK, disk.PARTIAL} or self._root.is_file():
                raise StoreError(f"{self._root} holds something other than a store of mcmcjax.")
            return None
        try:
            content = json.loads((self._root / IDENTITY).read_bytes())
        except (OSError, ValueError) as error:
            raise self.damaged(IDENTITY, f"cannot be read ({error})") from error
        match content:
            case {"format": int(version)} if version > FORMAT:
                raise StoreError(
                    f"{self} has format {version}, which needs a later release of mcmcjax."
                )
            case {"format": version, "run": {"release": str()}} if version == FORMAT:
                return content["run"]
        raise self.damaged(IDENTITY, "does not describe a run")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock when this process dies."""
        extras.require("filelock", extra="store")
        # A soft lock would outlive its process. Forked children do not inherit this one.
        lock = filelock.FileLock(self._root / _LOCK, blocking=False, fallback_to_soft=False)
        with self._writing():
            self._root.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise StoreError(f"{self} is being written by another run.") from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                    raise
                raise StoreError(
                    f"{self} is on a file system without locks. Choose a path on another."
                ) from error
        try:
            yield
        finally:
            lock.release()

    def create(self, identity: dict[str, Any]) -> None:
        content = json.dumps({"format": FORMAT, "run": identity}, indent=1).encode()
        with self._writing():
            disk.write(self._root, [(IDENTITY, content)])
            disk.sync_directories(self._root.resolve().parents)

    def save(self, identity: dict[str, Any], checkpoint: Checkpoint, finished: bool) -> None:
        """Write a whole store where there is nothing yet. A failure leaves the path free again."""

        def refuse_a_run() -> None:
            if self.identity() is not None:
                raise StoreError(f"{self} already holds a run. Choose another path.")

        # Check before locking too, since locking would add a file to a path that is refused.
        refuse_a_run()
        with self.locked():
            refuse_a_run()
            try:
                self.create(identity)
                self.write(checkpoint, finished)
            except BaseException:
                for name in *arrays.GROUPS, _CHECKPOINTS:
                    shutil.rmtree(self._root / name, ignore_errors=True)
                for name in arrays.METADATA, IDENTITY:
                    (self._root / name).unlink(missing_ok=True)
                raise

    def write(self, checkpoint: Checkpoint, finished: bool) -> None:
        """Add a checkpoint. Its draws extend the stored ones, or are empty after a retuning."""
        groups, stored = checkpoint.groups, arrays.length(self._index)
        discards = any(array.shape[1] < stored for g in groups.values() for array in g.values())
        kept = {} if discards else self._index
        start, index = arrays.length(kept), arrays.indexed(groups, kept)
        first = max(self._numbers(), default=0) + 1
        # The previous checkpoint is kept in case this one is damaged later. If its draws are being
        # discarded it is of no use, so this one is written twice instead.
        before, number = (first, first + 1) if discards else (self._number, first)
        with self._writing():
            metadata = self._metadata(index, number, finished)
            listing = metadata.pop(arrays.METADATA)
            disk.write(
                self._root,
                itertools.chain(
                    arrays.chunks(groups, index, start),
                    arrays.labels(index, start),
                    disk.differing(self._root, metadata.items()),
                ),
            )
            for new in range(first, number + 1):
                with disk.writing(self._root, _name(new)) as file:
                    self._codec.write(
                        file, report=checkpoint.report, index=index, state=checkpoint.state
                    )
            self._number, self._newest, self._index = number, number, index
            disk.write(self._root, [(arrays.METADATA, listing)])
            self._keep_only({before, number})

    def repair(self, finished: bool) -> None:
        """Rewrite Zarr's metadata and coordinates to match the checkpoint last read or written."""
        with self._writing():
            # A writer that was killed may have left its last checkpoint's name unsynced.
            disk.sync_directories([self._root / _CHECKPOINTS])
            metadata = self._metadata(self._index, self._number, finished)
            listing = [(arrays.METADATA, metadata.pop(arrays.METADATA))]
            for files in arrays.labels(self._index), metadata.items(), listing:
                disk.write(self._root, disk.differing(self._root, files))

    def warn_of_metadata(self) -> None:
        """Warn of damaged Zarr metadata, which xarray needs and only a writer can repair."""
        names = arrays.unreadable_metadata(self._root, self._index)
        # A run that has gone on meanwhile may have discarded the draws.
        if names and self._newest == max(self._numbers(), default=0):
            warnings.warn(
                f"{self} is damaged: {', '.join(names)} cannot be read. The draws are whole, but "
                "xarray may need that metadata. Repeat the call that wrote it to repair it.",
                stacklevel=3,
            )

    def latest(self, check: Callable[[Checkpoint], object], with_state: bool) -> Checkpoint | None:
        """The newest checkpoint that is whole and passes `check`. It warns if it skips one."""
        # The checkpoints are listed last, so that a concurrent writer cannot make one seem missing.
        has_had_one = any((self._root / n).exists() for n in (arrays.METADATA, *arrays.GROUPS))
        shown, numbers = arrays.attributes(self._root).get("checkpoint"), self._numbers()
        self._newest, damage = max(numbers, default=0), []
        if isinstance(shown, int) and shown > self._newest:
            damage.append(f"{_name(shown)} is missing")
        elif has_had_one and not numbers:
            damage.append(f"{_CHECKPOINTS}/*.npz are missing")
        for number in reversed(numbers):
            try:
                checkpoint = self._read(number, check, with_state)
            except MemoryError:
                raise
            except Exception as error:  # damaged bytes can fail in any way
                if self._numbers() != numbers:  # a writer has replaced it meanwhile
                    return self.latest(check, with_state)
                damage.append(f"{_name(number)}: {error}")
                continue
            if damage:
                warnings.warn(
                    f"{self} is damaged ({damage[0]}). Using the checkpoint before.", stacklevel=3
                )
            return checkpoint
        if damage:
            raise StoreError(f"{self} is damaged, and no checkpoint is whole. {'; '.join(damage)}.")
        return None

    def check_unchanged(self) -> None:
        """Refuse to go on unless the store ends where this one last read or wrote."""
        newest = max(self._numbers(), default=0)
        if newest > self._newest:
            raise StoreError(f"{self} has gone on since this fit. Extend the latest one.")
        if newest < self._number:
            raise self.damaged(self.checkpoint_name, "is missing")

    def _read(
        self, number: int, check: Callable[[Checkpoint], object], with_state: bool
    ) -> Checkpoint:
        with zipfile.ZipFile(self._root / _name(number)) as archive:
            report, index = (self._codec.read(archive, part) for part in ("report", "index"))
            state = self._codec.read(archive, "state") if with_state else None
        checkpoint = Checkpoint(report, arrays.read(self._root, index), state)
        check(checkpoint)
        self._number, self._index = number, index
        return checkpoint

    def _keep_only(self, numbers: set[int]) -> None:
        """Remove the other checkpoints, and then any draws that only they counted."""
        for old in set(self._numbers()) - numbers:
            (self._root / _name(old)).unlink(missing_ok=True)
        unused = [self._root / group for group in arrays.GROUPS if (self._root / group).exists()]
        if unused and not arrays.length(self._index):
            disk.sync_directories([self._root / _CHECKPOINTS])
            for group in unused:
                shutil.rmtree(group)
            disk.sync_directories([self._root])

    def _numbers(self) -> list[int]:
        stems = (path.stem for path in (self._root / _CHECKPOINTS).glob("*.npz"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    @staticmethod
    def _metadata(index: arrays.Index, number: int, finished: bool) -> dict[str, bytes]:
        attributes = {"mcmcjax_format": FORMAT, "finished": finished, "checkpoint": number}
        return arrays.metadata(index, attributes)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(
                f"{self} cannot be written: {error.strerror or error}. Any checkpoint in it is "
                "intact. Repeat the call once that is put right."
            ) from error


def _name(number: int) -> str:
    return f"{_CHECKPOINTS}/{number}.npz"
