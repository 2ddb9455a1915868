"""The manual agrees with the code, and its tutorials work as they are written."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import REPOSITORY

from difffl.node.config.sections import STRATEGIES
from difffl.node.link.protocol.codecs import CODECS

DOCS = REPOSITORY / "docs"
FENCE = re.compile(r"(?:Save\sthis\sas\s`(?P<file>[^`]+)`:\n\n)?^```(?P<kind>\w+)\n(?P<text>.*?)^```", re.M | re.S)
TOPS = "benchmarks|docs|examples|experiments|launcher|node|src|tests|topologies|\\.ci"
PATH = re.compile(rf"(?<![\w/.-])(?:{TOPS})/[\w./*-]*[\w/*]")
LINK = re.compile(r"\]\((?!https?:|#)([^)#]+)")
COMMENT = re.compile(r'""".*?"""|#[^\n]*', re.S)


@pytest.fixture(scope="module")
def generate():
    return runpy.run_path(str(DOCS / "generate.py"))


def test_the_generated_pages_are_up_to_date(generate):
    pages = generate["pages"]()
    assert {page.stem for page in pages} == {"commands", "experiments", "protocol", "python", "settings"}
    for page, text in pages.items():
        assert page.read_text() == text, f"{page.name} is stale; run `python docs/generate.py`"


def test_a_setting_without_a_description_is_refused(generate):
    from difffl.launcher.run.results import NodeResult

    with pytest.raises(ValueError, match=r"\.status has no docstring"):
        generate["settings"](NodeResult)


@pytest.mark.parametrize(("key", "choices"), [("algorithm.strategy", STRATEGIES), ("link.codec", CODECS)])
def test_a_settings_description_names_all_its_choices(key, choices):
    [row] = [line for line in (DOCS / "reference/settings.md").read_text().splitlines() if f"| `{key}` |" in line]
    assert set(choices) <= set(re.findall(r"`(\w+)`", row))


def test_every_path_that_a_page_or_a_comment_names_exists():
    listed = subprocess.run(["git", "ls-files"], cwd=REPOSITORY, capture_output=True, text=True, check=True)
    named = []
    for file in (REPOSITORY / name for name in listed.stdout.splitlines()):
        if file.suffix == ".md":
            text = file.read_text()
            named += [(file, file.parent, link) for link in LINK.findall(text)]
        elif file.suffix in (".py", ".toml", ".yml") or file.name in ("Dockerfile", "Makefile", "run"):
            text = "\n".join(COMMENT.findall(file.read_text()))
        else:
            continue
        named += [(file, REPOSITORY, path) for path in PATH.findall(text)]
    assert len(named) > 100
    lost = [f"{file}: {path}" for file, base, path in named if not ((base / path).exists() or any(base.glob(path)))]
    assert not lost, "\n".join(lost)


def shape(text):
    """Numbers depend on the CPU, and the widths of a table's columns on the numbers."""
    return " ".join(re.sub(r"[0-9][0-9.,]*|─+", "#", text).split())


def follow(site, tutorial):
    """Saves the page's files, runs its commands, and checks the output that it shows. Returns each run's result."""
    shutil.rmtree(site.folder)
    site.folder.mkdir()
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "DIFFFL_NO_REPORT": ""}
    printed = ""
    for block in FENCE.finditer((DOCS / "tutorials" / tutorial).read_text()):
        if block["file"]:
            (site / block["file"]).write_text(block["text"])
        elif block["kind"] == "sh":
            printed = site.run(shutil.which("sh"), "-ec", block["text"], fresh=True, env=environment).stdout
        else:
            assert block["kind"] == "text", f"nothing runs this block:\n{block['text']}"
            assert shape(block["text"]) in shape(printed)
    return {file.parent.name: json.loads(file.read_text()) for file in site.folder.glob("runs/*/result.json")}


def test_every_tutorial_is_followed_here():
    for page in (DOCS / "tutorials").iterdir():
        assert f'follow(site, "{page.name}")' in Path(__file__).read_text()


@pytest.mark.slow
def test_the_first_run(site):
    runs = follow(site, "first-run.md")
    accuracies = [each["accuracy"] for each in runs["first"]["epochs"]]
    assert accuracies[2::3] == pytest.approx([0.831, 0.877], abs=0.01)
    assert runs["alone"]["accuracy"] < runs["first"]["accuracy"] - 0.15
    for name in ("runs/first/report.html", "runs/first/nodes/1/model.safetensors", "comparison.html"):
        assert (site / name).stat().st_size


def test_ones_own_model_and_data_through_to_a_prediction(site):
    nodes = follow(site, "own-model.md")["pumps"]["nodes"]
    assert [id for id, each in nodes.items() if each["accuracy"] > 0.9] == ["north", "east", "south"]


@pytest.mark.slow
def test_writing_a_strategy(site):
    accuracy = {name: result["accuracy"] for name, result in follow(site, "strategy.md").items()}
    assert accuracy["median"] > max(0.7, accuracy["mean"] + 0.3)
    assert accuracy["momentum"] > accuracy["plain"] + 0.02
