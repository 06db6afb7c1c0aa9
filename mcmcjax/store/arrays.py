"""The draws as the files of Zarr groups that xarray and ArviZ open.

Every file but the draws' own chunks follows from a checkpoint's index, so reading depends on none
of them and a writer can restore them all. Zarr encodes in memory, since it syncs nothing to disk.
"""

import json
import math
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import zarr

from mcmcjax.store.disk import Files

type Groups = dict[str, dict[str, np.ndarray]]  # arrays (chain, draw, ...) by group and by name
type Index = dict[str, dict[str, dict[str, Any]]]  # where each is, its shape, dtype and checksum

GROUPS = ("posterior", "sample_stats")
METADATA = "zarr.json"
# Stores are read with these sizes of chunk, so they are part of the format.
_VALUES_PER_CHUNK, _MOST_DRAWS_PER_CHUNK, _LABELS_PER_CHUNK = 1 << 17, 1024, 1 << 16
_RESERVED_NAMES = re.compile(r"|chain|draw|zarr\.json|.*_dim_\d+|con|prn|aux|nul|com\d|lpt\d")


class _Array(NamedTuple):
    """A variable or a coordinate."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    dims: tuple[str, ...]

    def create(self, files: dict[str, Any]) -> zarr.Array[Any]:
        return zarr.create_array(
            zarr.storage.MemoryStore(files),
            name=self.path,
            shape=self.shape,
            dtype=self.dtype,
            chunks=self.chunks,
            # Draws hardly compress, unlike coordinates.
            compressors="auto" if len(self.shape) == 1 else None,
            dimension_names=self.dims,
            zarr_format=3,
            # A chunk of zeros must replace any that a dead writer left in its place.
            config={"write_empty_chunks": True},
        )


def length(index: Index) -> int:
    """The number of draws in each chain."""
    return max(
        (entry["shape"][1] for group in index.values() for entry in group.values()), default=0
    )


def indexed(groups: Groups, before: Index) -> Index:
    """The index of arrays that begin with the draws in `before`."""
    start, index = length(before), {}
    for group, arrays in groups.items():
        files = _file_names(list(arrays))
        index[group] = {
            name: {
                "path": files[name],
                "shape": array.shape,
                "dtype": array.dtype.name,
                "crc32": _checksum(array[:, start:], before[group][name]["crc32"] if start else 0),
            }
            for name, array in arrays.items()
        }
    return index


def chunks(groups: Groups, index: Index, start: int) -> Files:
    """The chunks that hold the draws from `start` on. The first also keeps its earlier draws."""
    for group, arrays in groups.items() if start < length(index) else ():
        for name, values in arrays.items():
            variable, files = _variable(group, index[group][name]), dict[str, Any]()
            stored = variable.create(files)
            for span in _spans(start, values.shape[1], variable.chunks[1]):
                files.clear()
                stored[:, span] = values[:, span]
                yield from _contents(files).items()


def labels(index: Index, start: int = 0) -> Files:
    """The chunks of the coordinates that change with the draws from `start` on."""
    for coordinate in _coordinates(index) if start < length(index) else ():
        if start and coordinate.dims != ("draw",):
            continue
        files: dict[str, Any] = {}
        stored = coordinate.create(files)
        for span in _spans(start, coordinate.shape[0], _LABELS_PER_CHUNK):
            files.clear()
            stored[span] = np.arange(span.start, span.stop)
            yield from _contents(files).items()


def metadata(index: Index, attributes: dict[str, Any]) -> dict[str, bytes]:
    """Every `zarr.json` by its path. That of the root repeats all the others."""
    files: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(files)
    zarr.create_group(store, attributes=attributes, zarr_format=3)
    for array in *_variables(index), *_coordinates(index):
        array.create(files)
    with warnings.catch_warnings():
        # It warns that consolidating is an extension of the specification.
        warnings.simplefilter("ignore", zarr.errors.ZarrUserWarning)
        zarr.consolidate_metadata(store)
    return _contents(files)


def attributes(root: Path) -> dict[str, Any]:
    """Those of the root group, or none if they cannot be read."""
    found = _parsed(root / METADATA).get("attributes")
    return found if isinstance(found, dict) else {}


def unreadable_metadata(root: Path, index: Index) -> list[str]:
    """The paths of the `zarr.json` files that are missing or corrupt."""
    arrays = [array.path for array in (*_variables(index), *_coordinates(index))]
    nodes = dict.fromkeys([*(f"{group}/" for group in index), ""] if arrays else [], "group")
    nodes |= {f"{path}/": "array" for path in arrays}
    return [
        node + METADATA
        for node, kind in nodes.items()
        if _parsed(root / node / METADATA).get("node_type") != kind
    ]


def read(root: Path, index: Index) -> Groups:
    """The arrays of an index, or a `ValueError` that names one that is damaged."""
    for group, entries in index.items():
        paths = {name: entry["path"] for name, entry in entries.items()}
        # A writer goes on to use these paths, so they must not lead out of the store.
        if group not in GROUPS or paths != _file_names(list(entries)):
            raise ValueError("its index has paths that are not the variables'")
    return {
        group: {name: _read(root, group, entry) for name, entry in entries.items()}
        for group, entries in index.items()
    }


def _read(root: Path, group: str, entry: dict[str, Any]) -> np.ndarray:
    variable = _variable(group, entry)
    if not variable.shape[1]:
        return np.empty(variable.shape, variable.dtype)
    path = root / variable.path
    place = zarr.storage.StorePath(zarr.storage.LocalStore(root, read_only=True), variable.path)
    try:
        array = np.asarray(zarr.Array.from_dict(place, variable.create({}).metadata.to_dict())[:])
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{path} cannot be read ({error})") from error
    # Zarr would fill a missing chunk with zeros.
    if _checksum(array, 0) != entry["crc32"]:
        raise ValueError(f"{path} does not match its checksum")
    return array


def _variable(group: str, entry: dict[str, Any]) -> _Array:
    chains, _, *shape = entry["shape"]
    draws = _VALUES_PER_CHUNK // max(chains * math.prod(shape), 1)
    return _Array(
        f"{group}/{entry['path']}",
        tuple(entry["shape"]),
        entry["dtype"],
        (chains, min(max(draws, 1), _MOST_DRAWS_PER_CHUNK), *(max(size, 1) for size in shape)),
        ("chain", "draw", *(f"{entry['path']}_dim_{axis}" for axis in range(len(shape)))),
    )


def _variables(index: Index) -> list[_Array]:
    if not length(index):
        return []
    return [_variable(group, entry) for group in index for entry in index[group].values()]


def _coordinates(index: Index) -> list[_Array]:
    sizes = {
        (variable.path.partition("/")[0], dim): size
        for variable in _variables(index)
        for dim, size in zip(variable.dims, variable.shape, strict=True)
    }
    return [
        _Array(f"{group}/{dim}", (size,), "int64", (_LABELS_PER_CHUNK,), (dim,))
        for (group, dim), size in sizes.items()
    ]


def _spans(start: int, stop: int, size: int) -> Iterator[slice]:
    for first in range(start - start % size, stop, size):
        yield slice(first, min(first + size, stop))


def _contents(files: dict[str, Any]) -> dict[str, bytes]:
    return {path: buffer.to_bytes() for path, buffer in files.items()}


def _parsed(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}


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
        if _RESERVED_NAMES.fullmatch(file.lower()) or file.lower() in map(
            str.lower, files.values()
        ):
            file += f"~{len(files)}"
        files[name] = file
    return files
