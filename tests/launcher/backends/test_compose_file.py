"""What `difffl compose` writes, and what goes into a bundle. No engine is needed."""

import re

import pytest
import yaml
from support import REPOSITORY, tiny

from difffl.launcher.backends import bundle
from difffl.launcher.backends.bundle import CodeBundle, common_root
from difffl.launcher.compose.places import service_name
from difffl.node.config.topology_file import read_topology
from difffl.node.errors import Mistake


def compose(site, document, *words, **options):
    site.write(document)
    return site.run("difffl", "compose", "net.json", *words, **options)


def binds(service):
    return {each["source"]: each["target"] for each in service["volumes"] if isinstance(each, dict)}


def test_the_repositorys_compose_file_is_what_the_command_writes(site, monkeypatch):
    monkeypatch.setattr(site, "folder", REPOSITORY)
    written = site.run("difffl", "compose", "topologies/fig1.json").stdout
    remedy = "run: difffl compose topologies/fig1.json --out docker-compose.yml"
    assert written == (REPOSITORY / "docker-compose.yml").read_text(), remedy
    services = yaml.safe_load(written)["services"]
    assert list(services) == ["setup", "report", *(f"node-{id}" for id in range(1, 21))]
    assert [name for name, each in services.items() if "build" in each] == ["setup"]


def test_any_ids_give_distinct_host_names():
    ids = ["1", "Pi-3", "pi_3", "pi--3", "Zürich", "Zörich", "R&D", "$x", "東京", "-", "x" * 100, "x" * 99, "\u212a"]
    names = [service_name(id) for id in [*ids, "k"]]
    assert names[:2] == ["node-1", "node-pi-3"]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"node-[a-z0-9-]{0,57}[a-z0-9]", name) for name in names)


def test_paths_lead_from_the_compose_file_and_dollars_stay_text(site):
    for folder in ("data/$x", "data/b", "deploy", "home/tests", "absolute"):
        (site / folder).mkdir(parents=True)
    document = tiny(["$x", "b"]) | {"data": {"source": "data/{id}", "test": "~/tests"}}
    words = ["--out", "deploy/compose.yml", "--data", site / "absolute", "--set", "seed=1", "--pip", "timm>=1"]
    compose(site, document, *words, env={"HOME": str(site / "home")})
    services = yaml.safe_load((site / "deploy/compose.yml").read_text())["services"]
    node = services[service_name("$x")]
    assert node["command"] == ["node", "--id=$$x"]
    assert binds(node) == {
        "./runs/${DIFFFL_RUN:-net-compose}/nodes/$$x": "/out/nodes/$$x",
        "../data/$$x": "/site/data/$$x",
        str(site / "home/tests"): "/tmp/tests",
        str(site / "absolute"): str(site / "absolute"),
    }
    assert services["report"]["command"][1:] == [
        "../net.json",
        "--out",
        "runs/${DIFFFL_RUN:-net-compose}",
        "--set=seed=1",
    ]
    assert "DIFFFL_EXTRA_PACKAGES=timm>=1" in services["setup"]["build"]["args"]
    assert (site / "deploy" / services["setup"]["build"]["context"]).resolve() == REPOSITORY.resolve()


def test_nodes_reach_only_each_other_unless_asked(site):
    for words, is_internal in [([], True), (["--internet"], False)]:
        written = compose(site, tiny(2), *words)
        assert yaml.safe_load(written.stdout)["networks"]["default"]["internal"] is is_internal
    assert "name them with --data" in written.stderr


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({"data": {"source": "data/{id}"}}, [], "no data for node 1 at"),
        ({"data": {"source": "torchvision:CIFAR10", "root": "sets"}}, [], "`difffl check net.json` downloads it"),
        ({"algorithm": {"strategy": "centralized"}}, [], "for local launches only"),
        ({"training": {"device": "cuda"}}, [], "torch for the CPU only"),
        ({"model": "tiny2.py:model"}, [], 'did you mean "tiny.py"'),
        ({"model": f"{REPOSITORY}/tests/tasks/tiny.py:model"}, [], "relative to the topology file"),
        ({}, ["--source", "."], "is not a clone of difffl"),
        ({}, ["--out", "tiny.py"], "`difffl compose` did not write it"),
    ],
)
def test_what_cannot_work_is_refused(site, changes, words, message):
    assert message in compose(site, tiny(2) | changes, *words, status=2).stderr


def test_a_parcel_holds_the_code_and_links_to_the_rest(site, tmp_path, monkeypatch):
    for name in ("../lib/net.py", "pack/inner/a.py", "env/pyvenv.cfg", "env/b.py", ".git/c.py", "1.key", "pack/d.npz"):
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(name)
    topology = read_topology(site.write(tiny(2) | {"model": "../lib/net.py:model"}))
    packed = CodeBundle.from_bytes(CodeBundle.pack(topology, {}, common_root(topology), {}).to_bytes())
    tasks = {f"site/{file.name}" for file in site.folder.glob("*.py")}
    assert set(packed.files) == {"site/net.json", "lib/net.py", "site/pack/inner/a.py", *tasks}

    (site / "../lib/net.py").write_text("changed since")
    there = packed.unpack(tmp_path / "a-worker")
    assert there.path("../lib/net.py").read_text() == "../lib/net.py"
    assert there.path("pack/d.npz").read_text() == "pack/d.npz"

    monkeypatch.setattr(bundle, "MAX_CODE_BYTES", 100)
    with pytest.raises(Mistake, match="a folder of their own"):
        CodeBundle.pack(topology, {}, common_root(topology), {})
