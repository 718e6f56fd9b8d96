import networkx as nx
import numpy as np
import pytest
import torch
from support import TOYS, simulate, simulator, weights

import mpifgm
from mpifgm.data.base import Reader
from mpifgm.data.source import Source
from mpifgm.protocols import graphs
from mpifgm.runtime.shared_model import initial_module


@pytest.mark.parametrize("graph", ["ring", "grid", "random"])
def test_exact_consensus_on_full_batches_is_central_training(out, graph):
    words = (
        f"protocol.name=consensus protocol.iterations=exact protocol.graph={graph} stop.batches=120 "
        "data.batch_size=5000 "
        "data.partition=dirichlet data.alpha=0.01 optimizer.name=sgd optimizer.lr=0.5 optimizer.schedule=constant"
    )
    sim = simulator(out, words, 6)
    assert sim.run() == 0
    config = sim.hub.config
    sources = [Source(config.data, 0, site, 6) for site in range(1, 7)]
    schema = Reader.agree({1: sources[0].summary()}, config.data)
    shards = [source.stream(schema).batch(0) for source in sources]
    assert len({len(y) for _, y in shards}) > 3 and all(len(y.unique()) < 10 for _, y in shards)
    x, y = (torch.cat(parts) for parts in zip(*shards, strict=True))
    model = initial_module(config, schema)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert all((weights(out)[name] - value).abs().max() < 1e-5 for name, value in model.state_dict().items())

    run, edges = mpifgm.Run(out), graphs.generate(graph, 6, 0)
    carried = run.table("messages").query("kind == 'model'")
    assert len(carried) and all(edges.has_edge(row.rank, row.peer) for row in carried.itertuples())
    assert run.summary()["bytes_peer"] == carried.query("sent")["bytes"].sum()


@pytest.mark.parametrize("name", ["ring", "grid", "random"])
def test_linear_consensus_contracts_as_its_spectrum_predicts(name):
    matrix = graphs.metropolis(graphs.generate(name, 12, 0))
    assert np.allclose(matrix, matrix.T) and np.allclose(matrix.sum(1), 1)
    rate = np.abs(np.linalg.eigvalsh(matrix - 1 / 12)).max()
    start = np.random.default_rng(0).normal(size=12)
    spreads = [np.std(np.linalg.matrix_power(matrix, steps) @ start) for steps in range(61)]
    assert all(after <= rate * before + 1e-15 for before, after in zip(spreads, spreads[1:], strict=False))
    assert spreads[60] / spreads[59] == pytest.approx(rate, rel=0.02)


@pytest.mark.parametrize("sites", [1, 2, 3, 7, 16, 32, 64])
def test_every_graph_reaches_the_mean_in_float32_along_its_edges(sites):
    trees = [nx.random_labeled_tree(sites, seed=seed) for seed in range(3)]
    drawn = [
        nx.convert_node_labels_to_integers(graph, 1)
        for graph in (*trees, nx.path_graph(sites), nx.star_graph(sites - 1))
    ]
    for graph in drawn + [graphs.generate(name, sites, 1) for name in ("ring", "grid", "complete", "random")]:
        values = start = np.random.default_rng(1).normal(size=(sites, 500)).astype("f4")
        allowed = nx.to_numpy_array(graph, sorted(graph)) + np.eye(sites)
        for matrix in graphs.definitive_plan(graph):
            assert not matrix[allowed == 0].any()
            values = (matrix @ values).astype("f4")
        assert np.abs(values - start.mean(0)).max() < 1e-5


def test_a_ring_of_64_needs_no_fall_back():
    assert len(graphs.definitive_plan(graphs.generate("ring", 64, 0))) == 32


def test_an_edge_list(tmp_path, capsys):
    (tmp_path / "edges").write_text("\ufeff# a path\r\n1,2\r\n\r\n2 3\r\n4\t5\r\n")
    words = f"protocol.name=consensus protocol.graph={tmp_path}/edges data.name={TOYS}:blobs"
    assert simulator(tmp_path / "a", words, 5).run() == 2
    assert "its parts are [1, 2, 3] and [4, 5]" in capsys.readouterr().err
    (tmp_path / "edges").write_text("1 2\n2 3\n")
    assert simulate(tmp_path / "b", words).summary()["accuracy"] > 0.8
