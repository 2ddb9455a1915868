import re

import pytest
from support import REPOSITORY


@pytest.mark.slow
def test_the_benchmark_gives_figures_for_every_target(site):
    run = site.start("python", REPOSITORY / "benchmarks/run.py", "--quick", fresh=True).wait(seconds=280)
    assert re.search(r"\d+ cores of .* torch \d", run.stdout)
    _, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"\|.*", run.stdout))
    measured = [row for row in rows if "Flower" not in row[1]]
    assert {row[0] for row in measured} == {"speed", "memory", "start", "scale", "overhead", "exchange"}
    for _, measure, figures, ratio, target, verdict in measured:
        assert re.search(r"[1-9][\d.,]* (s|ms|MB)|0\.\d+ s", figures), measure
        assert re.fullmatch(r"[-+]?\d+\.\d+(%| s)?", ratio), measure
        assert target, measure
        assert not verdict, "tiny sizes say nothing about a target"
