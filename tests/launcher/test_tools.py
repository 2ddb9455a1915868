import json

import networkx as nx
import pytest
from click.testing import CliRunner
from support import REPOSITORY, tiny

from difffl.launcher.cli.tools import tools
from difffl.launcher.tools.graphs import KINDS


def difffl(*words, status=0):
    result = CliRunner().invoke(tools, [str(word) for word in words])
    assert result.exit_code == status, result.output
    return result


def graph_from(*words):
    document = json.loads(difffl("topology", *words).stdout)
    graph = nx.empty_graph(document["nodes"])
    graph.add_edges_from(document["edges"])
    return graph


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [7, 200])
def test_each_kind_is_connected_and_the_same_every_time(kind, size):
    graph = graph_from(kind, size)
    assert list(graph) == list(range(1, size + 1))
    assert nx.is_connected(graph)
    assert graph.edges == graph_from(kind.upper(), size).edges


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["line", 5], nx.path_graph(5)),
        (["ring", 5], nx.cycle_graph(5)),
        (["ring", 1], nx.empty_graph(1)),
        (["star", 5], nx.star_graph(4)),
        (["grid", 12], nx.grid_2d_graph(3, 4)),
        (["complete", 5], nx.complete_graph(5)),
        (["random-regular", 9, "--degree", 2], nx.cycle_graph(9)),
        (["geometric", 6, "--radius", 2], nx.complete_graph(6)),
        (["small-world", 9, "--rewire", 0], nx.circulant_graph(9, [1, 2])),
    ],
    ids=str,
)
def test_the_kinds_have_their_shapes(words, expected):
    assert nx.is_isomorphic(graph_from(*words), expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rign", 5], 'did you mean "ring"?'),
        (["ring"], "how many nodes?"),
        (["ring", 5, "--degree", 3], "no use for --degree"),
        (["random-regular", 5, "--degree", 3], "no graph of 5 nodes has degree 3"),
        (["geometric", 30, "--radius", 0.01], "raise --degree or --radius"),
        (["complete", 5000], "more edges than the limit"),
        (["ring", 5, "--out", REPOSITORY / "README.md"], "exists already"),
    ],
)
def test_what_cannot_be_made_is_refused(words, message):
    assert message in difffl("topology", *words, status=2).stderr


@pytest.mark.parametrize(
    "text",
    [
        "1 pi\npi 007\n",
        "\ufeff# links\r\n1\tpi\r\n\r\npi\t007",
        "1 pi {'weight': 2}\npi  007 {}\n",
        "1 pi 0.5 # strong\npi 007 2\n",
        'Source,Target,Type\n1,pi,Undirected\n"pi", 007,Undirected\n,,\n',
        "weight,,target,source\n2,,pi,1\n,,007,pi\n",
        "from;to;weight\n1;pi;0,5\npi;007;1\npi;1;1\n",
    ],
)
def test_edge_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "edges.txt").write_bytes(text.encode())
    expected = {"format": 1, "nodes": [1, "pi", "007"], "edges": [[1, "pi"], ["pi", "007"]]}
    assert json.loads(difffl("topology", tmp_path / "edges.txt").stdout) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2\nNew York Boston\n", "line 2: expected two ids"),
        ("here,there\n1,2\n", "if it holds headings"),
        ("1,2,1\n2,,3\n", "line 2: expected two ids"),
        ("0,1,0\n1,0,1\n0,1,0\n", "an adjacency matrix"),
        ("", "no edges"),
    ],
)
def test_an_ambiguous_edge_list_is_refused(tmp_path, text, message):
    (tmp_path / "edges.txt").write_text(text)
    assert message in difffl("topology", tmp_path / "edges.txt", status=2).stderr


def test_graphml_keeps_the_attributes_that_mean_something(tmp_path):
    graph = nx.Graph([("Zürich", "R&D")])
    graph.add_node("R&D", samples=50, colour="red")
    nx.write_graphml(graph, tmp_path / "net.graphml")
    difffl("topology", tmp_path / "net.graphml", "--out", tmp_path / "net.json")
    assert json.loads((tmp_path / "net.json").read_bytes())["nodes"] == ["Zürich", {"id": "R&D", "samples": 50}]
    nx.write_graphml(graph.to_directed(), tmp_path / "net.graphml")
    assert "no direction" in difffl("topology", tmp_path / "net.graphml", status=2).stderr


def test_check_describes_the_main_job(site):
    assert site.run("difffl", "check", REPOSITORY / "topologies/fig1.json").stdout.splitlines() == [
        "nodes       20",
        "edges       45, 2 to 8 a node",
        "diameter    6",
        "cut nodes   4, 17",
        "model       199,210 shared numbers",
        "traffic     143.4 MB a round: 1.6 MB each way on a link, 12.7 MB from the busiest node",
    ]


def test_check_sizes_a_users_model_without_their_data(site):
    site.write(tiny(2, algorithm={"weights": "constant"}) | {"data": {"source": "elsewhere/{id}"}})
    assert "780 bytes each way on a link" in site.run("difffl", "check", "net.json").stdout
