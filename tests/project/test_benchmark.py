import re

import pytest
from support import REPOSITORY

SCORED = re.compile(r"([\d.]+) s, accuracy ([\d.]+)%")


@pytest.mark.slow
def test_the_benchmark_gives_figures_for_every_target(site):
    run = site.start("python", REPOSITORY / "benchmarks/run.py", "--quick", fresh=True).wait(seconds=280)
    assert re.search(r"\d+ cores of .* torch \d", run.stdout)
    _, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"\|.*", run.stdout))
    measured = [row for row in rows if "Flower" not in row[1]]
    assert {row[0] for row in measured} == {"speed", "memory", "start", "scale", "overhead", "exchange"}
    assert not any(verdict for *_, verdict in measured), "tiny sizes say nothing about a target"
    [(_, _, figures, ratio, *_)] = [row for row in measured if row[0] == "speed"]
    (ours, accuracy), (theirs, their_accuracy) = (map(float, each) for each in SCORED.findall(figures))
    assert float(ratio) == pytest.approx(theirs / ours, abs=0.03)
    site.run("difffl-launch", REPOSITORY / "topologies/line4.json", "--set=training.epochs=1", "--out", "run")
    assert accuracy == pytest.approx(100 * site.result()["accuracy"], abs=0.06)
    assert their_accuracy > 15, "above chance; with its own first model and shards, it starts more slowly"
    for _, _, figures, ratio, *_ in (row for row in measured if "exchange / pyzmq" in row[1]):
        ours, bare = map(float, re.findall(r"(?:difffl|pyzmq) ([\d.]+) s", figures))
        assert (ours - 0.0005) / (bare + 0.0005) - 0.01 <= float(ratio) <= (ours + 0.0005) / (bare - 0.0005) + 0.01


def test_each_speed_trick_can_still_be_taken_out(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    from parts.tricks import TRICKS

    for _, file, old, new in TRICKS.values():
        text = (REPOSITORY / file).read_text()
        assert text.count(old) == 1, file
        compile(text.replace(old, new), file, "exec")
