"""Changes to files that a power cut leaves either made or not made."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

PARTIAL = "mcmcjax.partial"
# Windows, and some shared or read-only file systems, cannot sync a directory.
_CANNOT_SYNC = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP, errno.EROFS}

type Files = Iterable[tuple[str, bytes]]  # contents by path below the root


def write(root: Path, files: Files) -> None:
    """Put files on the disk, each one whole, in no certain order until this returns."""
    directories: set[Path] = set()
    for name, content in files:
        with _replacing(root, name) as file:
            file.write(content)
        directories.update(Path(name).parents)
    sync_directories(root / directory for directory in sorted(directories, reverse=True))


@contextlib.contextmanager
def writing(root: Path, name: str) -> Iterator[IO[bytes]]:
    """One file to fill, which is on the disk once the block ends."""
    with _replacing(root, name) as file:
        yield file
    sync_directories(root / directory for directory in Path(name).parents)


def differing(root: Path, files: Files) -> Files:
    """Those files that the disk lacks, or holds with other contents."""
    for name, content in files:
        if not (root / name).is_file() or (root / name).read_bytes() != content:
            yield name, content


def sync_directories(directories: Iterable[Path]) -> None:
    """A new or removed name is only on the disk once its directory is synced."""
    for directory in directories:
        try:
            descriptor = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise


@contextlib.contextmanager
def _replacing(root: Path, name: str) -> Iterator[IO[bytes]]:
    partial, path = root / PARTIAL, root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    # A rename that was cut short can leave this as a second name of a file in use.
    partial.unlink(missing_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
