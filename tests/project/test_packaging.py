"""Installed outside the checkout, it runs the main job."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest
from support import REPOSITORY


def run(*words, folder):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_package_is_listed():
    listed = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [each.parent for top in ("node", "launcher") for each in (REPOSITORY / top).rglob("__init__.py")]
    assert set(listed) == {"difffl", *(".".join(["difffl", *each.relative_to(REPOSITORY).parts]) for each in folders)}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_adds_one_name_and_runs_the_main_job(tmp_path, origin):
    run("git", "clone", "--quiet", REPOSITORY, "clone", folder=tmp_path)
    run(sys.executable, "-m", "venv", "env", folder=tmp_path)
    programs = tmp_path / "env/bin"
    [packages] = tmp_path.glob("env/lib/python*/site-packages")
    before = set(packages.iterdir())
    requirement = f"git+{(tmp_path / 'clone').as_uri()}"
    if origin == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "./clone", folder=tmp_path)
        [requirement] = tmp_path.glob("difffl-*.whl")
    run(programs / "pip", "install", "--no-deps", requirement, folder=tmp_path)
    assert {each.name for each in set(packages.iterdir()) - before if each.suffix != ".dist-info"} == {"difffl"}
    assert (packages / "difffl/py.typed").exists()
    assert "LeCun" in (packages / "difffl/node/data/mnist/README.md").read_text()

    # The dependencies are borrowed, to spare gigabytes. A folder added this way brings no editable install along.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(tmp_path / "clone/topologies/fig1.json", tmp_path)
    shutil.rmtree(tmp_path / "clone")
    home = run(programs / "python", "-c", "import difffl.node; print(difffl.node.__file__)", folder=tmp_path)
    assert home.startswith(str(packages))
    run(programs / "difffl-launch", "fig1.json", "--out", "run", folder=tmp_path)
    assert json.loads((tmp_path / "run/result.json").read_text())["accuracy"] >= 0.915
