"""report.html, from launches and from folders."""

import csv
import json
import shutil
import subprocess
import sys
from base64 import b64decode
from html.parser import HTMLParser
from statistics import fmean

import matplotlib
import networkx as nx
import numpy as np
import pytest
from report_support import amend, write_run
from support import tiny

import difffl
from difffl.launcher.report.background import reporting
from difffl.launcher.report.figures import Curve, Scale, draw_curves, render
from difffl.launcher.report.finding import find_runs
from difffl.launcher.report.graph import positions
from difffl.launcher.report.page import Chart, Section
from difffl.launcher.report.publishing import publish
from difffl.node.errors import Mistake

WITH_REPORT = {"DIFFFL_NO_REPORT": ""}


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.folder, self.tags, self.rows, self.text, self._tag = file.with_suffix(""), [], [], "", None
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self._tag = tag
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])

    def handle_endtag(self, tag):
        self._tag = None

    def handle_data(self, text):
        self.text += f" {text}"
        if self._tag in ("td", "th"):
            self.rows[-1].append(text)

    @property
    def figures(self):
        return {file.stem for file in self.folder.glob("*.png")}

    def sheet(self, name):
        with (self.folder / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))


def report(site, *words, page="run/report.html"):
    done = site.run("difffl", "report", *words)
    assert (done.stdout, done.stderr) == (f"{page}\n", "")
    return Page(site / page)


def test_a_launch_leaves_a_page_that_needs_no_other_file_and_agrees_with_the_result(site):
    site.write(tiny(3, epochs=2))
    assert "report: run/report.html" in site.launch(env=WITH_REPORT).stderr
    page = Page(site / "run/report.html")
    assert page.figures == {"by-epoch", "by-bytes", "graph", "weights", "time"}
    assert all((page.folder / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in page.figures)
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    embedded = {b64decode(each.removeprefix("data:image/png;base64,")) for each in sources}
    assert embedded == {file.read_bytes() for file in page.folder.glob("*.png")}
    links = [attributes["href"] for _, attributes in page.tags if "href" in attributes]
    assert all(link.startswith("#") or (site / "run" / link).is_file() for link in links)
    assert "None were recorded" in page.text

    epochs = [row for row in page.sheet("epochs") if row["score"] == "accuracy"]
    assert [float(row["mean"]) for row in epochs] == [each["accuracy"] for each in site.result()["epochs"]]
    last = {id: site.metrics(id)[-1] for id in "123"}
    assert float(epochs[-1]["lowest"]) == min(line["accuracy"] for line in last.values())
    assert float(epochs[-1]["bytes_per_node"]) == fmean(line["bytes_sent"] for line in last.values())
    given = {row["given_to"]: float(row["weight"]) for row in page.sheet("weights") if row["node"] == "2"}
    assert given == last["2"]["weights"]
    assert float(page.sheet("time")[0]["seconds_waiting"]) == last["1"]["seconds"]["exchanging"]

    (site / "run/report.html").unlink()
    site.launch("--set", "training.epochs=3", "--no-report", env=WITH_REPORT)
    assert len(site.result()["epochs"]) == 3
    assert not (site / "run/report.html").exists()


def test_an_interrupted_launch_leaves_a_report_which_the_next_one_replaces(site):
    site.write(tiny(2, epochs=2))
    site.hold(1, 3)
    launch = site.start_launch(env=WITH_REPORT)
    site.reaches(1, 3)
    launch.press_ctrl_c()
    launch.says("stopping once")
    site.release(1, 3)
    launch.wait(130)
    assert "Stopped before the last round" in Page(site / "run/report.html").text
    site.launch(env=WITH_REPORT)
    assert "Stopped before the last round" not in Page(site / "run/report.html").text


def test_a_report_that_cannot_be_written_costs_neither_the_result_nor_a_file_of_the_users(site):
    site.write(tiny(2, epochs=1))
    (site / "run/nodes").mkdir(parents=True)
    (site / "run/report.html").write_text("mine")
    said = site.launch(env=WITH_REPORT).stderr
    assert "no report was made" in said
    assert "difffl did not write it" in said
    assert site.result()["status"] == "finished"
    assert (site / "run/report.html").read_text() == "mine"


@pytest.mark.slow
def test_a_failed_call_of_launch_leaves_a_report_with_the_error(site, monkeypatch):
    def data(node):
        raise ValueError("the <b>scanner</b> is off")

    monkeypatch.delenv("DIFFFL_NO_REPORT")
    with pytest.raises(difffl.Failure, match="scanner"):
        difffl.launch(site.write(tiny(1)), data=data, out=site / "run", progress=False)
    page = Page(site / "run/report.html")
    assert "the <b>scanner</b> is off" in page.text
    assert "No node has tested its model yet" in page.text


def test_a_drawing_process_that_dies_is_only_mentioned(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("DIFFFL_NO_REPORT")
    (tmp_path / "matplotlib.py").write_text("import os; os._exit(9)")
    monkeypatch.syspath_prepend(tmp_path)
    with reporting() as report:
        report(tmp_path)
    assert "no report was made: its process died" in capsys.readouterr().err


def test_ids_stay_text_and_faults_say_who_and_how_often(site):
    ids = ["R&lt;D", "$x^$", "_north", "=1+1", "-2", "@home", "東京", "007"]
    run = write_run(site / "run", ids, scores=lambda *_: {"loss": 2, "metrics": {"<i>$^$": -0.5}})
    amend(run / "nodes/_north/metrics.jsonl", left_out={"=1+1": 12})
    amend(run / "nodes/-2/metrics.jsonl", left_out={"=1+1": 3})
    amend(run / "nodes/007/status.json", status="degraded", missing={"東京": "silent"}, missed_by={"東京": 5})
    amend(run / "nodes/東京/status.json", status="failed", error="=<script>x</script>", restarts=2, missed_rounds=4)
    (run / "nodes/007/log.txt").write_bytes(b"<script>\xff waits\n")
    with (run / "nodes/@home/metrics.jsonl").open("a") as file:
        file.write('{"epoch": 5, "rou')
    (run / "nodes/$x^$/status.json").write_text("{")

    page = report(site, "run")
    assert not {"script", "i"} & {tag for tag, _ in page.tags}
    assert {row[0] for row in page.rows} >= {*ids, "東京 (#7 in the figures)"}
    for row in (
        [
            "=1+1",
            "Left out by the guard against bad neighbours",
            "by _north in 12 of 24 rounds, by -2 in 3 of 24 rounds",
        ],
        ["東京", "Failed", "=<script>x</script>"],
        ["東京", "Not heard from in time", "by 007 in 5 of 24 rounds"],
        ["東京", "Missing from a neighbour's last round", "at 007 (silent)"],
        ["東京", "Died and was restarted", "2 times"],
        ["東京", "Skipped rounds, or combined them without all its neighbours", "4 rounds"],
        ["@home", "Could not be read", "1 line of metrics.jsonl"],
        ["007", "<script>\ufffd waits"],
    ):
        assert row in page.rows
    assert any(row[:2] == ["$x^$", "Could not be read"] for row in page.rows)
    assert "<i>$^$ by epoch" in page.text

    nodes = page.sheet("nodes")
    assert [row["node"] for row in nodes] == ["R&lt;D", "$x^$", "_north", "'=1+1", "'-2", "'@home", "東京", "007"]
    assert nodes[0]["<i>$^$"] == "-0.5"
    assert page.sheet("faults")[0]["detail"] == "'=<script>x</script>"
    contents = (page.folder / "nodes.csv").read_bytes()
    assert contents.startswith(b"\xef\xbb\xbf")
    assert b'"007"' in contents


def test_runs_are_compared(site):
    write_run(site / "a/run", 2, training={"epochs": 4, "test_every": 2}, algorithm={"strategy": "consensus"})
    write_run(site / "b/run", 2, algorithm={"strategy": "individual"})
    write_run(site / "c", 2, algorithm={"strategy": "centralized"}, reached=1)
    page = report(site, "a/run", "b/run", "c", "--out", "all of them.html", page="all of them.html")
    assert ["algorithm.strategy", "consensus", "individual", "centralized"] in page.rows
    assert ["training.test_every", "2", "1", "1"] in page.rows
    assert ["seed", "0"] in page.rows
    assert [row["epoch"] for row in page.sheet("epochs") if row["run"] == "a/run"] == ["2", "4"] * 2
    assert "with no bytes on record: b/run, site/c" in page.text
    assert {"by-epoch", "by-bytes", "1-weights", "2-graph", "3-classes"} <= page.figures
    assert not {"2-weights", "3-weights", "3-graph"} & page.figures


def test_a_large_run_with_a_node_missing(site):
    shutil.rmtree(write_run(site / "run", 200, has_copies=False) / "nodes/50")
    page = report(site, "run")
    assert page.figures == {"by-epoch", "by-bytes", "graph", "weights", "weights-spread", "classes", "time"}
    assert ["50", "No folder of it is here"] in page.rows
    assert "incomplete" in page.text
    assert "199 of 200" in page.text
    assert len(page.sheet("nodes")) == 200
    assert page.sheet("classes")[0] == {"node": "1", "class": "0", "samples": "400"}


def test_folders_from_sites_with_their_own_code_are_one_run(tmp_path):
    run = write_run(tmp_path / "run", ["north", "east", "south"], data={"source": "task.py:data"})
    for at, id in enumerate(["north", "east", "south"]):
        identity = json.loads((run / f"nodes/{id}/status.json").read_text())["identity"]
        amend(run / f"nodes/{id}/status.json", identity=identity | {"data.source": f"load{at} in code #{at}"})
        shutil.copytree(run / "nodes" / id, tmp_path / f"loose/from {id}")
        shutil.copytree(run / "nodes" / id, tmp_path / f"devices/{id}/run/nodes/{id}")
    loose = sorted(tmp_path.glob("loose/*"))
    for given in ([run], [run, run], [run / "nodes"], [tmp_path / "loose"], loose, [*tmp_path.glob("devices/*/run")]):
        [found] = find_runs(given)
        assert (found.status, len(found.by_epoch[4])) == ("finished", 3)
    assert [len(each.by_epoch[4]) for each in find_runs([run, *loose[:2]])] == [3, 2]
    other = write_run(tmp_path / "other", ["north", "east", "south"], seed=1)
    assert len(find_runs([run / "nodes/north", other / "nodes/east"])) == 2


def test_the_command_imports_neither_torch_nor_what_the_folder_names(site):
    run = write_run(site / "run", 1, [], model="trap.py:model", reached=0)
    for folder in (site.folder, run, run / "nodes/1"):
        (folder / "trap.py").write_text("raise SystemExit('imported')")
    script = "import sys; from difffl.launcher.cli.tools import tools\n"
    script += "tools(['report', '--help'], standalone_mode=False); assert 'matplotlib' not in sys.modules\n"
    script += (
        "tools(['report', '1'], standalone_mode=False); assert not {'torch', 'matplotlib.pyplot'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], cwd=run / "nodes", check=True)
    assert "trap.py:model" in Page(run / "report.html").text
    assert [each.name for each in (run / "nodes").iterdir()] == ["1"]


def test_a_wrong_folder_is_named(site):
    write_run(site / "runs/first", 2)
    assert "nowhere: no such folder" in site.run("difffl", "report", "nowhere", status=2).stderr
    for folder, message in ((site / "tiny.py", "a file, not a folder"), (site / "runs", r"holds no run.*runs/\*")):
        with pytest.raises(Mistake, match=message):
            find_runs([site / "runs/first", folder])
    assert "expected a folder" in site.run("difffl", "report", "runs/first", "--out", "tiny.py", status=2).stderr


def test_publishing_replaces_only_its_own_files(tmp_path):
    def page(name):
        return Section("page", [Chart(name, "", lambda: draw_curves([], Scale("x"), Scale("y")))])

    publish(page("old"), tmp_path / "report.html")
    (tmp_path / "report/mine.png").write_text("mine")
    with pytest.raises(Mistake, match=r"mine\.png exists"):
        publish(page("mine"), tmp_path / "report.html")
    publish(page("new"), tmp_path / "report.html")
    assert Page(tmp_path / "report.html").figures == {"new", "mine"}
    assert (tmp_path / "report/mine.png").read_text() == "mine"


def test_figures_neither_follow_nor_change_the_users_settings():
    def draw():
        figure = draw_curves([Curve("_first $^$", [1, 2], [1, 1000])], Scale("x"), Scale("y", may_be_logarithmic=True))
        assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == ["_first $^$"]
        assert figure.axes[0].get_yscale() == "log"
        return figure

    usual = render(draw)
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        before = matplotlib.rcParams.copy()
        assert render(draw) == usual
        assert dict.__eq__(matplotlib.rcParams, before)


@pytest.mark.parametrize("kind", [nx.path_graph, nx.cycle_graph, nx.complete_graph, nx.wheel_graph])
@pytest.mark.parametrize("count", [2, 3, 20, 300])
def test_nodes_are_drawn_apart_and_inside_the_figure(kind, count):
    graph = kind(count)
    points = positions([list(graph[node]) for node in graph], 7, 4, gap=0.7 if count <= 20 else 0)
    assert abs(points.real).max() <= 3.501
    assert abs(points.imag).max() <= 2.001
    assert abs(points[:, None] - points)[np.triu_indices(count, 1)].min() > (0.5 if count <= 20 else 0)
