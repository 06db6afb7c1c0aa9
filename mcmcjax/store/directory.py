"""The files of a store, and the order of writes that keeps it whole whenever the writer dies."""

import contextlib
import json
import os
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mcmcjax.core import extras
from mcmcjax.store import arrays
from mcmcjax.store.codec import Codec

FORMAT = 1
_IDENTITY, _LOCK, _PARTIAL, _CHECKPOINTS = (
    "mcmcjax.json",
    "mcmcjax.lock",
    "mcmcjax.partial",
    "checkpoints",
)


class StoreError(OSError, ValueError):
    """A store is refused, damaged or not writable. After a failed write, `fit` has the draws."""

    fit: Any = None


class Checkpoint(NamedTuple):
    """`report` and `groups` stay readable in later releases; `state` is for this one."""

    report: dict[str, Any]
    groups: arrays.Groups
    state: Any


class Store:
    """Draws are appended first, then a checkpoint that counts them appears whole, by a rename."""

    def __init__(self, path: Any, codec: Codec) -> None:
        if not isinstance(path, str | os.PathLike) or not str(path):
            raise TypeError(f"store must be the path of a directory, got {path!r}.")
        if "://" in str(path):
            raise StoreError(f"store must be a local directory, not the address {path}.")
        self._root, self._codec = Path(path).expanduser().absolute(), codec
        self._number = 0  # of the checkpoint that was last read or written
        self._newest = 0  # of any there was then, damaged or not
        self._index: arrays.Index = {}

    def __str__(self) -> str:
        return f"The store {self._root}"

    def identity(self) -> dict[str, Any] | None:
        """What identifies the stored run; None if there is no run yet, and nothing else either."""
        if not (self._root / _IDENTITY).is_file():
            is_free = self._root.is_dir() and {*os.listdir(self._root)} <= {_LOCK, _PARTIAL}
            if self._root.exists() and not is_free:
                raise StoreError(f"{self._root} holds something other than a store of mcmcjax.")
            return None
        try:
            content = json.loads((self._root / _IDENTITY).read_text("utf-8"))
            version, identity = content["format"], content["run"]
        except (ValueError, KeyError, TypeError) as error:
            raise StoreError(f"{self} is damaged: {_IDENTITY} cannot be read.") from error
        if version != FORMAT:
            raise StoreError(
                f"{self} has format {version}, which needs a later release of mcmcjax."
            )
        return identity

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock when a process dies."""
        extras.require("zarr", extra="store")
        filelock = extras.require("filelock", extra="store")
        lock = filelock.FileLock(self._root / _LOCK, blocking=False)
        with self._writing():
            self._root.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise StoreError(f"{self} is being written by another run.") from None
        try:
            yield
        finally:
            lock.release()

    def create(self, identity: dict[str, Any]) -> None:
        with self._writing(), self._replacing(self._root / _IDENTITY) as file:
            file.write(json.dumps({"format": FORMAT, "run": identity}, indent=1).encode())

    def write(self, checkpoint: Checkpoint, finished: bool) -> None:
        with self._writing():
            index = arrays.append(self._root, checkpoint.groups, self._index)
            number = max(self._numbers(), default=0) + 1
            (self._root / _CHECKPOINTS).mkdir(exist_ok=True)
            with self._replacing(self._path(number)) as file:
                self._codec.write(
                    file, report=checkpoint.report, index=index, state=checkpoint.state
                )
            # The one before stays, in case this one is damaged later.
            outdated = set(self._numbers()) - {number, self._number}
            self._number, self._newest, self._index = number, number, index
            self.publish(finished)
            for old in outdated:
                self._path(old).unlink()

    def publish(self, finished: bool) -> None:
        """Show readers of Zarr the checkpoint that was last read or written."""
        with self._writing():
            arrays.publish(
                self._root, self._index, {"mcmcjax_format": FORMAT, "finished": finished}
            )

    def latest(self, with_state: bool = True) -> Checkpoint | None:
        """The newest checkpoint that is whole. Passing over a damaged one is warned of."""
        damage, numbers = [], self._numbers()
        self._newest = max(numbers, default=0)
        for number in reversed(numbers):
            try:
                checkpoint = self._read(number, with_state)
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                if not self._path(number).exists():  # a writer has replaced it meanwhile
                    return self.latest(with_state)
                damage.append(f"{self._path(number).name}: {error}")
                continue
            if damage:
                warnings.warn(
                    f"{self} is damaged ({damage[0]}). Using the checkpoint before.", stacklevel=3
                )
            return checkpoint
        if damage:
            raise StoreError(f"{self} is damaged, and no checkpoint is whole. {'; '.join(damage)}.")
        return None

    def has_moved_on(self) -> bool:
        """Whether another writer has added a checkpoint since this one last read or wrote."""
        return max(self._numbers(), default=0) != self._newest

    def _read(self, number: int, with_state: bool) -> Checkpoint:
        with self._path(number).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            report, index = (self._codec.read(archive, part) for part in ("report", "index"))
            state = self._codec.read(archive, "state") if with_state else None
        groups = arrays.read(self._root, index)
        self._number, self._index = number, index
        return Checkpoint(report, groups, state)

    def _numbers(self) -> list[int]:
        stems = (path.stem for path in (self._root / _CHECKPOINTS).glob("*.npz"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _path(self, number: int) -> Path:
        return self._root / _CHECKPOINTS / f"{number}.npz"

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[IO[bytes]]:
        partial = self._root / _PARTIAL
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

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
