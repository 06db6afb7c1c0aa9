"""The root of a sparse precision, by eliminating clusters that do not touch, level after level.

Each level is two batched matrix products, so applying the root needs no sequential solve.
"""

import collections

import numpy as np
lazy from scipy import sparse

from mcmcjax.core.field import Level, SparseRoot

_CLUSTER, _FEW_LEFT, _MOST_LEFT = 16, 200, 1500
_WEAK = 0.005
_LEAST_SHARE = 0.2  # of the coordinates that are left, which a level must eliminate
_MOST_WEIGHTS = 300  # for each coordinate
_LEAST_EIGENVALUE = 1e-6  # relative to the diagonal


def sparse_root(
    precision: sparse.csr_array, sd: np.ndarray
) -> tuple[SparseRoot, np.ndarray] | None:
    """The root and the order of its coordinates, unless the graph has no small separators.

    `precision` is that of the coordinates divided by `sd`, and has a unit diagonal.
    """
    left, eliminated = np.arange(len(sd)), []
    while len(left) > _FEW_LEFT:
        clusters = _clusters(precision)
        if clusters.size < _LEAST_SHARE * len(left) or clusters.size == len(left):
            break
        level, rest, precision = _eliminate(precision, clusters)
        eliminated.append((left[clusters], level.replace(parents=left[rest][level.parents])))
        left = left[rest]
        precision = _without_weak_links(precision, sd[left])
    weights = len(left) ** 2 + sum(level.weights.size for _, level in eliminated)
    if len(left) > _MOST_LEFT or weights > _MOST_WEIGHTS * len(sd):
        return None
    roots = _roots(precision.toarray()[None])
    top = Level(np.zeros((1, 0), int), np.zeros((1, len(left), 0)), *roots)
    eliminated = [(left[None], top), *eliminated[::-1]]
    order = np.concatenate([members.ravel() for members, _ in eliminated])
    places = np.argsort(order).astype(np.int32)
    levels = tuple(
        Level(
            places[level.parents],
            sd[members][..., None] * level.weights / sd[level.parents][:, None],
            sd[members][..., None] * level.roots,
            level.inverse_roots / sd[members][:, None],
        )
        for members, level in eliminated
    )
    volume = sum(np.linalg.slogdet(level.roots)[1].sum() for level in levels)
    return SparseRoot(levels, np.array(volume)), order


def _clusters(graph: sparse.csr_array) -> np.ndarray:
    """Sets of equal size with no link between them, grown breadth first from the least linked."""
    degrees = np.diff(graph.indptr)
    neighbours = np.split(graph.indices, graph.indptr[1:-1])
    is_free = degrees <= 4 * np.quantile(degrees, 0.8)
    seeds = collections.deque(np.argsort(degrees, kind="stable").tolist())
    clusters: list[list[int]] = []
    members: list[int] = []
    frontier: collections.deque[int] = collections.deque()
    while seeds:
        if not is_free[node := (frontier or seeds).popleft()]:
            continue
        is_free[node] = False
        members.append(node)
        frontier.extend(neighbours[node].tolist())
        if len(members) == _CLUSTER:
            is_free[list(frontier)] = False
            clusters.append(members)
            members, frontier = [], collections.deque()
    return np.array(clusters, int).reshape(-1, _CLUSTER)


def _eliminate(
    precision: sparse.csr_array, clusters: np.ndarray
) -> tuple[Level, np.ndarray, sparse.csr_array]:
    """The clusters given the rest, the indices of the rest, and its marginal precision."""
    rest = np.setdiff1d(np.arange(precision.shape[0]), clusters)
    rows = precision[clusters.ravel()]
    own, shared = rows[:, clusters.ravel()].tocoo(), rows[:, rest].tocoo()
    blocks = np.zeros((*clusters.shape, _CLUSTER))
    blocks[*divmod(own.row, _CLUSTER), own.col % _CLUSTER] = own.data

    cluster, member = divmod(shared.row.astype(int), _CLUSTER)
    pairs, pair = np.unique(cluster * len(rest) + shared.col, return_inverse=True)
    slot = pair - np.searchsorted(pairs, cluster * len(rest))
    parents = np.zeros((len(clusters), slot.max(initial=-1) + 1), int)
    coupling = np.zeros((*clusters.shape, parents.shape[1]))
    parents[cluster, slot], coupling[cluster, member, slot] = shared.col, shared.data

    roots, inverse_roots = _roots(blocks)
    half = roots.mT @ coupling
    indices = (index.ravel() for index in np.broadcast_arrays(parents[..., None], parents[:, None]))
    explained = sparse.csr_array(((half.mT @ half).ravel(), tuple(indices)), (len(rest),) * 2)
    level = Level(parents, -roots @ half, roots, inverse_roots)
    return level, rest, precision[rest][:, rest] - explained


def _without_weak_links(precision: sparse.csr_array, sd: np.ndarray) -> sparse.csr_array:
    """Elimination links all parents of a cluster, but most of them too weakly to matter.

    A dropped link that pulled two coordinates together leaves the diagonal too, so that moving
    the whole field stays as free as it was.
    """
    entries, roots = precision.tocoo(), np.abs(precision.diagonal()) ** 0.5
    weak = entries.data * (np.abs(entries.data) < _WEAK * roots[entries.row] * roots[entries.col])
    pulls = weak.clip(max=0) * (sd[entries.row] / sd[entries.col]).clip(max=3)
    entries.data = entries.data - weak
    return (entries + sparse.diags_array(np.bincount(entries.row, pulls, len(sd)))).tocsr()


def _roots(precisions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Roots of the covariances in their eigenvectors, which sort them from smooth to rough."""
    values, vectors = np.linalg.eigh(precisions)
    factors = np.abs(values).clip(_LEAST_EIGENVALUE)[:, None] ** 0.5
    return vectors / factors, (vectors * factors).mT
