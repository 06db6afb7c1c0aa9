"""Nested values as a NumPy `.npz` archive of JSON and arrays. Reading one runs no code."""

import io
import json
import zipfile
from typing import IO, Any

import numpy as np


class Codec:
    """Handles what JSON does, tuples, arrays, and some named tuples and dataclasses."""

    def __init__(self, *records: type) -> None:
        self._records = {record.__name__: record for record in records}

    def write(self, file: IO[bytes], **sections: Any) -> None:
        """Write each section as a member of JSON, which refers to arrays by name."""
        members: dict[str, Any] = {}
        for name, value in sections.items():
            members[name] = np.frombuffer(json.dumps(self._encode(value, members)).encode(), "u1")
        np.savez(file, allow_pickle=False, **members)

    def read(self, archive: zipfile.ZipFile, section: str) -> Any:
        def member(name: str) -> np.ndarray:
            # Only a member that is read to its end has its checksum verified.
            return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)

        def decode(entry: dict[str, Any]) -> Any:
            ((kind, content),) = entry.items()
            if kind == "array":
                return member(content)
            if kind in ("dict", "tuple"):
                return dict(content) if kind == "dict" else tuple(content)
            return self._records[kind](**dict(content))

        return json.loads(member(section).tobytes(), object_hook=decode)

    def _encode(self, value: Any, arrays: dict[str, Any]) -> Any:
        def pairs(items: Any) -> list[Any]:
            return [[key, self._encode(item, arrays)] for key, item in items]

        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            arrays[name := f"array{len(arrays)}"] = value
            return {"array": name}
        if self._records.get(kind := type(value).__name__) is type(value):
            fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
            return {kind: pairs(fields.items())}
        if isinstance(value, dict):
            return {"dict": pairs(value.items())}
        if isinstance(value, list | tuple):
            items = [self._encode(item, arrays) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        return value
