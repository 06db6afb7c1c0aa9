"""The draws as Zarr groups that xarray and ArviZ open."""

import contextlib
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mcmcjax.core import extras

type Groups = dict[str, dict[str, np.ndarray]]  # arrays (chain, draw, ...) by group and by name
type Index = dict[str, dict[str, dict[str, Any]]]  # where each is, its shape, dtype and checksum

_VALUES_PER_CHUNK = 1 << 17
_TAKEN = re.compile(r"chain|draw|zarr\.json|.*_dim_\d+|con|prn|aux|nul|com\d|lpt\d")


def append(root: Path, groups: Groups, index: Index) -> Index:
    """Write the draws that come after those in `index`, and return the index of them all."""
    return {
        group: _append_to_group(root / group, arrays, index.get(group, {}))
        for group, arrays in groups.items()
    }


def read(root: Path, index: Index) -> Groups:
    """The arrays of an index, or a `ValueError` that names one that is damaged."""
    return {
        group: {name: _read(root / group / entry["path"], entry) for name, entry in arrays.items()}
        for group, arrays in index.items()
    }


def publish(root: Path, index: Index, attributes: dict[str, Any]) -> None:
    """Show readers the draws of an index, by replacing the one file that lists the arrays."""
    with _zarr() as zarr:
        top = zarr.open_group(root, mode="a", use_consolidated=False)
        for group, arrays in index.items():
            if not any(entry["shape"][1] for entry in arrays.values()) and group in top:
                del top[group]
        if dict(top.attrs) != attributes:
            top.attrs.update(attributes)
        zarr.consolidate_metadata(root)


def _append_to_group(path: Path, arrays: dict[str, np.ndarray], index: Any) -> Any:
    length = next(iter(arrays.values())).shape[1]
    start = min(next((entry["shape"][1] for entry in index.values()), 0), length)
    files = _file_names(list(arrays))
    # Even with nothing new, a writer that died may have left the arrays longer.
    if length:
        with _zarr() as zarr:
            group = zarr.open_group(path, mode="a" if start else "w", use_consolidated=False)
            if not start:
                _create(group, {files[name]: array for name, array in arrays.items()})
            for name, array in arrays.items():
                stored = group[files[name]]
                stored.resize(array.shape)
                stored[:, start:] = array[:, start:]
            group["draw"].resize((length,))
            group["draw"][start:] = np.arange(start, length)
    return {
        name: {
            "path": files[name],
            "shape": array.shape,
            "dtype": array.dtype.name,
            "crc32": _checksum(array[:, start:], index[name]["crc32"] if start else 0),
        }
        for name, array in arrays.items()
    }


def _create(group: Any, arrays: dict[str, np.ndarray]) -> None:
    sizes: dict[str, int] = {}
    for name, array in arrays.items():
        chains, _, *shape = array.shape
        dims = ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(len(shape)))]
        sizes |= dict(zip(dims, array.shape, strict=True))
        draws = int(np.clip(_VALUES_PER_CHUNK // max(array[:, 0].size, 1), 1, 1024))
        chunks = (chains, draws, *(max(size, 1) for size in shape))
        # Draws hardly compress.
        group.create_array(
            name,
            shape=array.shape,
            dtype=array.dtype,
            chunks=chunks,
            compressors=None,
            dimension_names=dims,
        )
    for dim, size in sizes.items():
        group.create_array(dim, data=np.arange(size), chunks=(1 << 16,), dimension_names=[dim])


def _read(path: Path, entry: dict[str, Any]) -> np.ndarray:
    shape = tuple(entry["shape"])
    if not shape[1]:
        return np.empty(shape, entry["dtype"])
    with _zarr() as zarr:
        try:
            array = zarr.open_array(path, mode="r")[:, : shape[1]]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} cannot be read ({error})") from error
    # Zarr would fill a missing chunk with zeros.
    if array.shape != shape or _checksum(array, 0) != entry["crc32"]:
        raise ValueError(f"{path} does not match its checksum")
    return array


def _checksum(array: np.ndarray, so_far: int) -> int:
    """CRC-32 over the draws in order, so that it can be continued."""
    rows = max(_VALUES_PER_CHUNK * array.shape[1] // max(array.size, 1), 1)
    for start in range(0, array.shape[1], rows):
        so_far = zlib.crc32(array[:, start : start + rows].swapaxes(0, 1).tobytes(), so_far)
    return so_far


def _file_names(names: list[str]) -> dict[str, str]:
    """A directory name for each variable: never a path, and distinct even if case is ignored."""
    files: dict[str, str] = {}
    for name in names:
        file = re.sub(r"[^\w.,\-]|^\.|^_(?=_)|\.$", lambda m: f"%{ord(m[0]):02X}", name)[:60]
        if _TAKEN.fullmatch(file.lower()) or file.lower() in map(str.lower, files.values()):
            file += f"~{len(files)}"
        files[name] = file
    return files


@contextlib.contextmanager
def _zarr() -> Iterator[Any]:
    zarr = extras.require("zarr", extra="store")
    with warnings.catch_warnings():
        # It warns of the checkpoints beside its groups, and that consolidating is an extension.
        warnings.simplefilter("ignore", zarr.errors.ZarrUserWarning)
        yield zarr
