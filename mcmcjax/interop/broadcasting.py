"""A column of observations against a row of predictions, which pairs each with all the others."""

from collections.abc import Collection

type Shape = tuple[int, ...]


def refuse_outer_product(
    name: str, observed: Shape, scored: Shape, declared: Collection[int] = ()
) -> None:
    """Refuse data that vary along one axis and are repeated along another of the same length.

    `scored` is the shape after broadcasting. Two axes in `declared` (plates) may be paired.
    """
    axes = range(-len(scored), 0)
    padded = (1,) * (len(scored) - len(observed)) + observed
    varying = [axis for axis in axes if padded[axis] > 1]
    repeated = [axis for axis in axes if padded[axis] == 1]
    if any(
        scored[one] == scored[other] and not (one in declared and other in declared)
        for one in varying
        for other in repeated
    ):
        raise ValueError(
            f"The data of {name!r} have shape {observed}, but broadcast against their distribution "
            f"to {scored}, so each observation counts many times. A column (n, 1) has met a "
            "vector (n,): flatten it with `.ravel()` or `[:, 0]`. If every pair is meant, pass "
            f"`np.broadcast_to(data, {scored})`."
        )
