import json
from pathlib import Path

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import REPOSITORY

from difffl.node.config.identity import differences, shared_identity
from difffl.node.config.topology_file import parse_overrides, parse_topology, read_topology, topology_text
from difffl.node.errors import Mistake

PAIR = {"nodes": [1, 2], "edges": [[1, 2]]}
KEY = "rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7"


def parsed(document, **overrides):
    return parse_topology(document, Path("net.json"), overrides)


def alone(id):
    return {"nodes": [id], "edges": []}


MISTAKES = [
    (PAIR | {"training": {"epoch": 3}}, 'training.epoch: unknown key; did you mean "epochs"?'),
    (PAIR | {"epochs": 3}, 'epochs: unknown key; did you mean "training.epochs"?'),
    (PAIR | {"link": {"zzz": 3}}, "link.zzz: unknown key; the keys here are codec, timeout"),
    (alone({"id": 1, "clases": [1]}), 'nodes[0].clases: unknown key; did you mean "classes"?'),
    (PAIR | {"algorithm": {"strategy": "difusion"}}, 'did you mean "diffusion"?'),
    (PAIR | {"algorithm": {"epsilon": 0.3}}, 'algorithm.epsilon: only the strategy "consensus" uses it'),
    (PAIR | {"algorithm": {"strategy": "corrected", "gompertz": 3}}, 'gompertz: only the weights "adaptive" use it'),
    (PAIR | {"algorithm": {"strategy": "individual", "gompertz": 3}}, '"individual" weighs no neighbours'),
    (PAIR | {"training": {"epochs": 0}}, "training.epochs: must be greater than or equal to 1, not 0"),
    (PAIR | {"training": {"epochs": 2.5}}, "training.epochs: expected a whole number, not 2.5"),
    (PAIR | {"training": {"epochs": True}}, "training.epochs: expected a number, not true"),
    (PAIR | {"training": {"step_size": "0,01"}}, 'training.step_size: expected a number, not "0,01"'),
    (PAIR | {"training": {"step_size": float("nan")}}, "training.step_size: must be a finite number"),
    (PAIR | {"training": 3}, "training: expected an object"),
    (PAIR | {"training": {"device": "gpu"}}, 'training.device: "gpu" is not cpu, mps, cuda'),
    (PAIR | {"format": 2}, "format: this difffl reads format 1, not 2"),
    ({"nodes": [1]}, "edges: missing"),
    ({"nodes": [], "edges": []}, "nodes: the list is empty"),
    ({"nodes": 3, "edges": []}, "nodes: expected a list"),
    ({"nodes": list(range(10_001)), "edges": []}, "more than the limit of 10,000"),
    ({"nodes": [1, "1"], "edges": []}, 'nodes[1].id: "1" is also the id of nodes[0]'),
    ({"nodes": ["pi", "PI"], "edges": []}, "letter case does not tell ids apart"),
    (alone("a/b"), "cannot name a folder on every system: it holds /"),
    (alone(".."), "it ends with a dot"),
    (alone("con.txt"), "Windows reserves that name"),
    (alone("pi "), "starts or ends with a space"),
    (alone("\ud800"), "control character"),
    (alone("x" * 101), "longer than 100 bytes"),
    (alone(1.5), "an id is a whole number or a name, not 1.5"),
    (alone({"id": 1, "address": "pi"}), 'nodes[0].address: "pi" is not HOST:PORT'),
    (alone({"id": 1, "address": "::1:7000"}), "is not HOST:PORT"),
    (alone({"id": 1, "public_key": "%" * 40}), "nodes[0].public_key: not a key"),
    (alone({"id": 1, "public_key": KEY}) | {"watchers": [{"id": 2, "public_key": KEY}]}, "also the public_key of"),
    ({"nodes": ["pi-1", "pi-2"], "edges": [["pi-1", "pi2"]]}, '"pi2" is not in nodes; did you mean "pi-2"?'),
    (PAIR | {"edges": [[1, 2, 3]]}, "edges[0]: an edge is a pair of ids"),
    (PAIR | {"edges": [[1, 2], [2, 2]]}, 'edges[1]: joins "2" to itself'),
    ({"nodes": [1, 2, 3], "edges": [[1, 3]]}, "not connected; its 2 parts are [1, 3], [2]"),
    (nx.node_link_data(nx.DiGraph([(1, 2)]), edges="edges"), "directed: edges have no direction"),
    (PAIR | {"data": {"skewed": [3]}}, 'data.skewed: "3" is not in nodes'),
    (PAIR | {"data": {"alpha": 0.1}}, 'data.alpha: only the split "dirichlet" uses it'),
    (PAIR | {"data": {"source": "task.py:data", "samples": 5}}, "data.samples: each node has its own data"),
    (alone({"id": 1, "classes": [1]}) | {"data": {"source": "task.py:data"}}, "nodes[0].classes: each node has its"),
    (PAIR | {"data": {"source": "./photos"}}, "data.source: put {id} in the path"),
    (PAIR | {"data": {"root": "here"}}, 'data.root: the source "mnist" has no use for it'),
    (PAIR | {"data": {"labels": ["cat", "Cat"]}}, 'data.labels: "Cat" is given twice'),
    (PAIR | {"model": "task.py"}, '"task.py:name"'),
    (PAIR | {"model": "tinny.py:model"}, 'tinny.py; did you mean "tiny.py"?'),
    (PAIR | {"model": "tiny.py:modle"}, 'model: tiny.py has no "modle"; did you mean "model"?'),
    (PAIR | {"model": "tiny.py:data"}, "model: difffl calls it as data(), which it cannot take"),
    (PAIR | {"data": {"source": "tiny.py:model"}}, "data.source: difffl calls it as model(node)"),
    (PAIR | {"training": {"lr": 0.1}}, 'training.lr: unknown key; did you mean "training.step_size"?'),
    (PAIR | {"model": "no_such.module:model"}, 'model: no module "no_such" is installed'),
    (PAIR | {"training": {"optimizer": "Adamm"}}, 'torch.optim has no "adamm"; did you mean "Adam"?'),
    (PAIR | {"training": {"optimizer_arguments": {"momentun": 1}}}, "unexpected keyword argument 'momentun'"),
    (alone({"id": 1, "classes": [10]}), "nodes[0].classes: the data has no class 10"),
    ('{"nodes": [1, 2],\n "edges": [[1, 2]],}', "line 2, column"),
    ('{"nodes": [1], "edges": [], "nodes": [2]}', "nodes: given twice"),
    ("", "not JSON at the end of the file"),
    ("[1, 2]", "expected an object"),
    ("[" * 100_000, "nested too deeply"),
    ('{"nodes": ' + "[" * 40 + "]" * 40 + "}", "nested deeper than the limit of 32"),
    (" " * (2**24 + 1), "larger than the limit of 16 MiB"),
    ('{"nodes": ["Zürich"], "edges": []}'.encode("latin-1"), "not UTF-8 text"),
]


@pytest.mark.parametrize(("contents", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_each_mistake_gets_its_message_and_status_2(site, contents, message):
    text = json.dumps(contents) if isinstance(contents, dict) else contents
    (site / "net.json").write_bytes(text.encode() if isinstance(text, str) else text)
    refused = site.launch(status=2)
    [line] = refused.stderr.splitlines()
    assert line.startswith("net.json: ")
    assert message in line
    assert not refused.stdout
    assert not (site / "run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "training.epoch=3"], '--set training.epoch: unknown key; did you mean "epochs"?'),
        (["--set", "epochs"], "--set epochs: expected KEY=VALUE"),
        (["--set", "nodes.1.samples=3"], "--set nodes.1.samples: only the keys of an object"),
        (["--sed", "1"], "No such option"),
    ],
)
def test_mistakes_on_the_command_line(site, words, message):
    site.write(PAIR)
    assert message in site.launch(*words, status=2).stderr


def test_a_missing_file_is_named(site):
    assert site.launch(status=2).stderr == "net.json: No such file or directory\n"


@pytest.mark.parametrize(
    "words",
    [["difffl-launch", "--help"], ["difffl-node", "--help"], ["difffl", "--help"], ["difffl-launch", "net.json"]],
    ids=" ".join,
)
def test_help_and_mistakes_come_before_any_slow_import(site, words):
    site.write(PAIR | {"training": {"epoch": 3}})
    command = site.run(*words, status=0 if "--help" in words else 2, fresh=True, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in command.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "networkx", "rich", "zmq"}


def test_the_main_job_writes_out_the_defaults():
    document = json.loads((REPOSITORY / "topologies/fig1.json").read_text())
    topology = parsed(document)
    assert topology.document() == parsed({key: document[key] for key in ("nodes", "edges")}).document()
    assert (len(topology.nodes), len(topology.edges), topology.training.rounds) == (20, 45, 180)
    for name, skewed in {"central": "5 11 12 13 14", "edge": "1 8 9 19 20"}.items():
        other = read_topology(REPOSITORY / f"topologies/{name}.json")
        assert (other.edges, list(other.data.skewed)) == (topology.edges, skewed.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_and_type_it_is_the_same_run(tmp_path, encoding):
    clean = {"nodes": [1, "Zürich"], "edges": [[1, "Zürich"]], "algorithm": {"strategy": "consensus"}}
    typed = {
        "nodes": [{"id": "1"}, "Zu\u0308rich"],
        "edges": [["Zürich", 1.0], ["1", "Zürich"]],
        "algorithm": {"strategy": " Consensus", "gompertz": 5.0},
        "training": {"epochs": "30", "batch_size": 10.0},
        "model": "MLP",
    }
    text = json.dumps(typed, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "net.json").write_bytes(text.encode(encoding))
    assert shared_identity(read_topology(tmp_path / "net.json")) == shared_identity(parsed(clean))


def test_an_override_may_leave_a_value_of_the_file_without_effect_but_not_bring_one():
    consensus = PAIR | {"algorithm": {"strategy": "consensus", "epsilon": 0.3}}
    assert parsed(consensus, **{"algorithm.strategy": "diffusion"}).document() == parsed(PAIR).document()
    with pytest.raises(Mistake, match=r"--set algorithm\.epsilon: only the strategy"):
        parsed(PAIR, **{"algorithm.epsilon": 0.3})


@pytest.mark.parametrize("key", ["edges", "nodes", "watchers", "data.skewed", "data.labels", "training.metrics"])
def test_a_long_list_of_wrong_entries_is_refused_at_the_first(key):
    with pytest.raises(Mistake, match=rf"^--set {key}\[0\]: [^\n]*$"):
        parsed(PAIR, **{key: [None] * 100_000})


def test_set_takes_json_or_else_text():
    assignments = ["training.epochs=3", "data.skewed=[1]", "algorithm.weights=constant", "model=a=b.py:f"]
    topology = parsed(PAIR, **parse_overrides(assignments))
    assert (topology.training.epochs, topology.data.skewed, topology.model) == (3, ("1",), "a=b.py:f")
    assert topology.algorithm.weights == "constant"


@pytest.mark.parametrize("key", ["edges", "links"])
def test_a_file_that_networkx_wrote_runs_as_it_is(site, key):
    graph = nx.grid_2d_graph(2, 2)
    graph.graph["name"] = "grid"
    graph.add_node((0, 1), colour="red", samples=50)
    graph.add_edge((0, 0), (0, 0))
    nx.set_edge_attributes(graph, 2.5, "weight")
    site.write(nx.node_link_data(graph, edges=key))
    site.launch("--set", "training.epochs=1")
    assert list(site.result()["nodes"]) == ["0-0", "0-1", "1-0", "1-1"]
    assert list(site.metrics("0-0")[0]["weights"]) == ["0-0", "0-1", "1-0"]
    assert site.record("0-1")["samples"] == 50


def test_what_is_and_is_not_part_of_a_runs_identity():
    def differing(**overrides):
        return differences(shared_identity(parsed(PAIR, **overrides)), shared_identity(parsed(PAIR)))

    wired = [{"id": 1, "address": "pi:1", "public_key": KEY, "device": "cuda"}, 2]
    free = {"link.timeout": 1, "training.threads": 4, "training.epochs": 99, "training.device": "mps", "nodes": wired}
    assert differing(**free) == ""
    assert differing(**{"data.split": "iid"}) == 'data.split is "iid" here and "mixed" there'
    assert differing(nodes=[2, 1]).startswith("nodes is")
    assert differing(nodes=[1, {"id": 2, "step_size": 1}]).startswith("the nodes' own step_size")


@pytest.mark.parametrize(
    "data", [{}, {"source": "t.py:f"}, {"source": "d/{id}", "labels": 3}, {"source": "a.npz", "split": "iid"}]
)
def test_the_settings_in_force_are_a_file_for_the_same_run(data):
    topology = parsed(PAIR | {"data": data})
    assert parsed(json.loads(topology_text(topology.document()))).document() == topology.document()


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "source", "target", "x"]), inner)
    ),
    max_leaves=6,
)
FULL = parsed(PAIR).document()
KEYS = [
    *FULL,
    *(
        f"{name}.{key}"
        for name in ("algorithm", "training", "data", "link")
        for key in type(getattr(parsed(PAIR), name)).model_fields
    ),
]


@settings(max_examples=600)
@given(st.sampled_from(KEYS), json_values, st.booleans())
def test_any_value_anywhere_is_a_topology_or_a_message(key, value, is_from_networkx):
    try:
        topology = parsed(PAIR | {"directed": False, key: value}) if is_from_networkx else parsed(PAIR, **{key: value})
    except Mistake as mistake:
        assert str(mistake).startswith(("net.json: ", "--set "))  # noqa: PT017
    else:
        assert parsed(topology.document()).document() == topology.document()
