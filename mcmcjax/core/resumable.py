"""Objects of a run whose progress can be copied out as plain values, and put back."""

from typing import Any, ClassVar

import numpy as np


class Resumable:
    """`saved` names the attributes that change. They are replaced, never changed in place.

    That makes a snapshot a few references, cheap enough to take after every block.
    """

    saved: ClassVar[tuple[str, ...]] = ()

    def snapshot(self) -> dict[str, Any]:
        return {name: _copied_out(getattr(self, name)) for name in self.saved}

    def restore(self, snapshot: dict[str, Any]) -> None:
        for name in self.saved:
            value = getattr(self, name)
            if isinstance(value, Resumable):
                value.restore(snapshot[name])
            elif isinstance(value, np.random.Generator):
                value.bit_generator.state = snapshot[name]
            else:
                setattr(self, name, snapshot[name])


def _copied_out(value: Any) -> Any:
    if isinstance(value, Resumable):
        return value.snapshot()
    return value.bit_generator.state if isinstance(value, np.random.Generator) else value
