import json
import os

import psutil
import pytest
from hypothesis import HealthCheck, settings
from support import TRACKING, Site, free_port, is_gone, wait_for

# Several processes share the cores, and idle threads spin.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
# test_report.py turns it on again.
os.environ.update(DIFFFL_NO_REPORT="1")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def site(tmp_path):
    """Fails a test whose commands ended but left a process behind."""
    site = Site(tmp_path)
    yield site
    try:
        ended = {command.pid for command in site.commands if command.status is not None}
        strays = [each for each in psutil.process_iter() if _session(each.pid) in ended]
        wait_for(lambda: all(map(is_gone, strays)), f"{strays} to end", seconds=20)
    finally:
        for command in site.commands:
            command.kill_all()


@pytest.fixture(
    params=[
        pytest.param({}, id="paper"),
        pytest.param({"algorithm": {"strategy": "corrected"}}, id="corrected", marks=pytest.mark.slow),
        pytest.param({"link": {"codec": "int4"}}, id="int4", marks=pytest.mark.slow),
        pytest.param({"algorithm": TRACKING, "link": {"codec": "int8"}}, id="tracking", marks=pytest.mark.slow),
    ]
)
def every_method(site, request):
    """Runs a test again with each method that keeps state of its own."""
    site.method = request.param


def _session(pid):
    try:
        return os.getsid(pid)
    except OSError:
        return None


@pytest.fixture
def peer_of(tmp_path):
    """Writes the topology, and returns what makes its peers."""

    from difffl import Peer
    from difffl.launcher.tools.keys import make_keys

    def wire(document):
        nodes = [{"id": id, "address": f"127.0.0.1:{free_port()}"} for id in document["nodes"]]
        (file := tmp_path / "net.json").write_text(json.dumps(document | {"nodes": nodes}))
        make_keys(file, None, tmp_path)
        return lambda id, model: Peer(file, id, model, samples=10, key=tmp_path / f"{id}.key")

    return wire
