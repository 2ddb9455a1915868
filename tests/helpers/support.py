"""Real processes for tests, and ways to wait for what they do."""

import ctypes
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import entry_points
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

REPOSITORY = Path(__file__).parents[2]
TASKS = REPOSITORY / "tests/tasks"
PATIENCE = 120
TRACKING = {"strategy": "tracking.py:GradientTracking", "weights": "metropolis"}
"""The example of a user's strategy, which every site has."""

# Commands are forked from a process that has imported torch, which would otherwise take most of the suite's time.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["difffl.launcher.backends.local.child", "difffl.launcher.tools.checking", "psutil", "pytest", "torch._dynamo"]
)


def wait_for(condition, what, seconds=PATIENCE):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


def together(function, *arguments):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, *arguments, timeout=PATIENCE))


def needs(suite, problem):
    """Skips a test that this machine cannot run, unless .ci/run has found that it should be able to."""
    if problem:
        (pytest.fail if suite in os.environ.get("DIFFFL_REQUIRED_SUITES", "").split() else pytest.skip)(problem)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def enter_namespace(namespace):
    descriptor = os.open(f"/run/netns/{namespace}", os.O_RDONLY)
    assert ctypes.CDLL(None).setns(descriptor, 0) == 0


def _become(words, folder, files, environment, is_fresh, prepare):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    if prepare:
        prepare()
    if is_fresh:
        os.execv(program := Path(sys.executable).parent / words[0], [program, *words[1:]])
    [command] = entry_points(group="console_scripts", name=words[0])
    command.load()(words[1:], prog_name=words[0])


class Command:
    """One of our commands, in a process group of its own. `fresh` runs the installed executable."""

    def __init__(self, words, folder, logs, env=None, fresh=False, prepare=None):
        self._files = [logs.with_suffix(".out"), logs.with_suffix(".err")]
        for file in self._files:
            file.touch()
        arguments = ([str(word) for word in words], folder, self._files, env or {}, fresh, prepare)
        self._process = _FORKS.Process(target=_become, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return self._files[0].read_text()

    @property
    def stderr(self):
        return self._files[1].read_text()

    @property
    def status(self):
        return self._process.exitcode

    def wait(self, expected=0, seconds=PATIENCE):
        self._process.join(seconds)
        assert self.status == expected, f"status {self.status}\n{self.stdout}\n{self.stderr}"
        return self

    def says(self, text):
        wait_for(lambda: self.status is not None or text in self.stderr, lambda: f"{text!r} in:\n{self.stderr}")
        assert text in self.stderr
        return self

    def signal(self, number):
        os.kill(self.pid, number)

    def press_ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)

    def kill_all(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(PATIENCE)


class Site:
    """A user's folder, with a topology file `net.json` and the tasks of tests/tasks."""

    def __init__(self, folder):
        self.folder = folder / "site"
        shutil.copytree(TASKS, self.folder, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(REPOSITORY / "examples/gradient_tracking/tracking.py", self.folder)
        self._logs, self.commands = folder, []
        self.method = {}
        """Sections whose keys go into every topology that is written."""

    def __truediv__(self, name):
        return self.folder / name

    def write(self, document, name="net.json"):
        changed = {section: document.get(section, {}) | keys for section, keys in self.method.items()}
        (self / name).write_text(json.dumps(document | changed if changed else document))
        return self / name

    def start(self, *words, **options):
        self.commands.append(Command(words, self.folder, self._logs / f"command-{len(self.commands)}", **options))
        return self.commands[-1]

    def run(self, *words, status=0, **options):
        return self.start(*words, **options).wait(status)

    def start_launch(self, *words, out="run", **options):
        return self.start("difffl-launch", "net.json", "--out", out, *words, **options)

    def launch(self, *words, status=0, **options):
        return self.start_launch(*words, **options).wait(status)

    def node(self, id, *words, file="net.json", out="run", **options):
        return self.start("difffl-node", file, "--id", id, "--out", out, *words, **options)

    def wire(self, document, host="127.0.0.1"):
        """Writes net.json with an address and a key for each node."""
        nodes = [each if isinstance(each, dict) else {"id": each} for each in document["nodes"]]
        nodes = [{"address": f"{host}:{free_port()}"} | node for node in nodes]
        self.write(document | {"nodes": nodes})
        self.run("difffl", "keys", "net.json")
        return json.loads((self / "net.json").read_text())

    def result(self, out="run"):
        return json.loads((self / out / "result.json").read_text())

    def record(self, id, out="run"):
        return json.loads((self / f"{out}/nodes/{id}/status.json").read_text())

    def metrics(self, id, out="run"):
        file = self / f"{out}/nodes/{id}/metrics.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def models(self, out="run"):
        found = {file.parent.name: file.read_bytes() for file in (self / out).glob("nodes/*/model.safetensors")}
        assert found
        return found

    def pid(self, id, out="run"):
        return int((self / f"{out}/nodes/{id}/pid").read_text())

    # Scripting by node and round, for runs with tiny.py's schedule.

    def pin_script(self):
        """For nodes that run a copy of tiny.py, which would look for its script beside that copy."""
        task = self / "tiny.py"
        task.write_text(task.read_text().replace("Path(__file__).parent", f"Path({str(self.folder)!r})"))

    def hold(self, id, round):
        """The node will stay at work in this round until it is released."""
        (self / f"hold-{id}-{round}").touch()

    def release(self, id, round):
        (self / f"hold-{id}-{round}").unlink()

    def launch_and_interrupt(self, round):
        """Ctrl-C comes while node 1 works on this round, and its neighbour 2 stops first."""
        self.hold(1, round)
        launch = self.start_launch()
        self.reaches(1, round)
        launch.press_ctrl_c()
        wait_for(lambda: not (self / "run/nodes/2/pid").exists(), "node 2 to stop")
        self.release(1, round)
        launch.wait(130)

    def rounds_begun(self, id):
        file = self / f"rounds-{id}"
        return [int(line) for line in file.read_text().split()] if file.exists() else []

    def forget_rounds(self):
        for file in self.folder.glob("rounds-*"):
            file.unlink()

    def reaches(self, id, round):
        def logs():
            return f"node {id} to reach round {round}:\n" + "\n".join(each.stderr for each in self.commands)

        wait_for(lambda: self.rounds_begun(id)[-1:] >= [round], logs)


def tiny(nodes, edges=None, *, link=None, algorithm=None, **training):
    """A topology that trains in milliseconds: a line unless `edges` says otherwise, with an epoch of two rounds."""
    nodes = list(range(1, nodes + 1)) if isinstance(nodes, int) else nodes
    ids = [each["id"] if isinstance(each, dict) else each for each in nodes]
    return {
        "nodes": nodes,
        "edges": [list(pair) for pair in pairwise(ids)] if edges is None else edges,
        "model": "tiny.py:model",
        "data": {"source": "tiny.py:data"},
        "algorithm": algorithm or {},
        "training": {"epochs": 5, "rounds_per_epoch": 2, "step_size": 0.1, "threads": 1, "schedule": "tiny.py:script"}
        | training,
        "link": link or {},
    }


_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", f"gw{2 + os.getpid() % 8}")[2:])
_ports = iter(range(10**9))


def free_port():
    """From below the range that the system hands to outgoing connections, so it stays free. So does port + 1000."""
    while True:
        port = 10000 + _WORKER % 10 * 2000 + next(_ports) % 1000
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1000)),
        ):
            return port
