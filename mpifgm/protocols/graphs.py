"""The graphs that consensus runs on, and the mixing plans that average over them."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np

from mpifgm.errors import Refusal

_TOLERANCE = 3e-6


class Stage(NamedTuple):
    """One exchange, for one site: send to `targets`, then take a weighted sum, its own value included."""

    targets: tuple[int, ...]
    weights: dict[int, float]


Plan = list[np.ndarray]  # k × k matrices, applied in turn; zero off the graph's edges


@functools.lru_cache(maxsize=8)
def generate(name: str, sites: int, seed: int) -> nx.Graph:
    """A connected graph on the nodes 1 to `sites`."""
    graph = nx.empty_graph(range(1, sites + 1))
    graph.add_edges_from((a + 1, b + 1) for a, b in _generate(name, sites, seed).edges if a != b)
    return graph


def read(name: str, sites: int) -> nx.Graph:
    graph = nx.empty_graph(range(1, sites + 1))
    graph.add_edges_from(_read_edges(Path(name), sites))
    if not nx.is_connected(graph):
        parts = " and ".join(str(sorted(part)) for part in nx.connected_components(graph))
        raise Refusal(f"The graph in {name} is disconnected; its parts are {parts}. Add edges that join them.")
    return graph


def _generate(name: str, sites: int, seed: int) -> nx.Graph:
    if name == "ring":
        return nx.cycle_graph(sites)
    if name == "grid":
        columns = math.ceil(math.sqrt(sites))
        grid = nx.convert_node_labels_to_integers(nx.grid_2d_graph(columns, columns), ordering="sorted")
        return grid.subgraph(range(sites))
    if name == "complete" or sites < 3:
        return nx.complete_graph(sites)
    random = np.random.default_rng(seed)
    while not nx.is_connected(graph := nx.gnp_random_graph(sites, 1.5 * math.log(sites) / sites, random)):
        pass
    return graph


def _read_edges(path: Path, sites: int) -> list[tuple[int, int]]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise Refusal(
            f"protocol.graph is not ring, grid, complete, random or a readable UTF-8 file: {error}."
        ) from error
    edges = []
    for number, line in enumerate(lines, 1):
        ends = line.partition("#")[0].replace(",", " ").replace(";", " ").removesuffix("{}").split()
        if ends and (len(ends) != 2 or not all(end.isdecimal() and 1 <= int(end) <= sites for end in ends)):
            raise Refusal(f"{path}, line {number}: {line!r} is not an edge. Write two sites from 1 to {sites}.")
        if ends and int(ends[0]) != int(ends[1]):
            edges.append((int(ends[0]), int(ends[1])))
    return edges


def metropolis(graph: nx.Graph) -> np.ndarray:
    adjacent = nx.to_numpy_array(graph, sorted(graph))
    degrees = adjacent.sum(1)
    weights = adjacent / (1 + np.maximum.outer(degrees, degrees))
    return weights + np.diag(1 - weights.sum(1))


@functools.lru_cache(maxsize=8)
def definitive_plan(graph: nx.Graph) -> Plan:
    """The exact mean in one stage for each distinct Laplacian eigenvalue, if float32 can bear it."""
    adjacent = nx.to_numpy_array(graph, sorted(graph))
    laplacian = np.diag(adjacent.sum(1)) - adjacent
    spectrum = np.linalg.eigvalsh(laplacian)
    distinct = spectrum[1:][np.diff(spectrum) > 1e-8]
    plan = [np.eye(len(graph)) - laplacian / value for value in _leja_order(distinct.tolist())]
    probe = np.random.default_rng(0).standard_normal((len(graph), 64)).astype(np.float32)
    mixed = probe
    with np.errstate(over="ignore", invalid="ignore"):
        for matrix in plan:
            mixed = (matrix @ mixed).astype(np.float32)
    return plan if np.abs(mixed - probe.mean(0)).max() < _TOLERANCE else tree_plan(graph)


def _leja_order(values: list[float]) -> list[float]:
    """Each next value is the farthest from those before it, which keeps partial products small."""
    ordered: list[float] = []
    while values:
        best = max(values, key=lambda v: round(sum(math.log(abs(v - o)) for o in ordered), 6) if ordered else v)
        values.remove(best)
        ordered.append(best)
    return ordered


@functools.lru_cache(maxsize=8)
def tree_plan(graph: nx.Graph) -> Plan:
    """Sum up a spanning tree and copy the mean down it. Every site ends with the same bits."""
    root = min(nx.center(graph))
    parents = dict(nx.bfs_predecessors(graph, root))
    up, down = [], []
    for layer in list(nx.bfs_layers(graph, root))[1:]:
        gather, spread = np.eye(len(graph)), np.eye(len(graph))
        for child in layer:
            gather[parents[child] - 1, child - 1] = spread[child - 1, parents[child] - 1] = 1
            spread[child - 1, child - 1] = 0
        up.append(gather)
        down.append(spread)
    if up:
        up[0][root - 1] /= len(graph)
    return up[::-1] + down


def stage(matrix: np.ndarray, site: int) -> Stage:
    targets = tuple(int(i) + 1 for i in np.flatnonzero(matrix[:, site - 1]) if i != site - 1)
    return Stage(targets, {int(j) + 1: float(matrix[site - 1, j]) for j in np.flatnonzero(matrix[site - 1])})
