"""A directory that holds a run: its draws as Zarr, and checkpoints. See docs/storage.md."""

from mcmcjax.store.codec import Codec
from mcmcjax.store.directory import IDENTITY, Checkpoint, Store, StoreError

__all__ = ["IDENTITY", "Checkpoint", "Codec", "Store", "StoreError"]
