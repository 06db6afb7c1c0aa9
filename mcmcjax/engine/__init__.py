"""The pure engine: a run is one pytree, and `advance` moves it on."""
