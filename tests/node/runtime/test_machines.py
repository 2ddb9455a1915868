"""Nodes on machines unlike the one that runs the tests: with a GPU, a CPU quota, or Windows's limits."""

import os
import signal
import subprocess
import sys
from multiprocessing.process import BaseProcess

import pytest
import stand_in
import torch
from support import tiny

from difffl.node.config.topology_file import parse_topology
from difffl.node.runtime import process


def _have_a_gpu():
    """The driver's count is made up. The rest is torch's own code, which fails if it goes on to use the GPU."""
    torch._C._cuda_getDeviceCount = lambda: int(os.environ.get("CUDA_VISIBLE_DEVICES") != "-1")


@pytest.mark.skipif(not torch.version.cuda or torch.cuda.is_available(), reason="needs torch for CUDA, and no GPU")
@pytest.mark.parametrize(
    ("env", "expected"),
    [({}, "False ForkProcess"), pytest.param({"CUDA_VISIBLE_DEVICES": "0"}, "SpawnProcess", marks=pytest.mark.slow)],
    ids=["hidden", "asked for"],
)
def test_a_cpu_run_is_never_forked_with_a_gpu_in_sight(site, env, expected):
    (site / "asking.py").write_text(
        "import multiprocessing, tiny, torch\n"
        "HAS_GPU = torch.cuda.is_available()\n"
        "def model():\n"
        "    print(HAS_GPU, type(multiprocessing.current_process()).__name__, flush=True)\n"
        "    return tiny.model()\n"
    )
    site.write(tiny(2, epochs=1, optimizer="Adam") | {"model": "asking.py:model"})
    assert expected in site.launch(env=env, prepare=_have_a_gpu).stderr


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, [0]),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"}, [4]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        (None, {}, []),
    ],
)
def test_cpu_quotas_are_read_from_either_version_of_control_groups(tmp_path, groups, files, expected):
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        if text:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
    assert list(process.cpu_quotas(tmp_path)) == expected


def test_the_lowest_quota_limits_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for quotas, expected in [([], 64), ([8, 3], 3), ([0], 1), ([100], 64)]:
        monkeypatch.setattr(process, "cpu_quotas", quotas.copy)
        assert process.cores() == expected


def test_nodes_with_one_host_share_a_machine(tmp_path):
    hosts = ["localhost", "127.0.0.2", "[::1]", "Pi.example", "pi.example", "192.0.2.1"]
    nodes = [{"id": id, "address": f"{host}:{7000 + id}"} for id, host in enumerate(hosts)]
    topology = parse_topology(tiny(nodes), tmp_path / "net.json")
    assert [process.nodes_beside(topology, id) for id in topology.running] == [3, 3, 3, 2, 2, 1]


def _have_four_cores():
    process.cores = lambda: 4


def test_nodes_started_by_hand_take_the_threads_of_a_launch(site):
    (site / "counting.py").write_text(
        "import tiny, torch\n"
        "def data(id):\n    print('threads', torch.get_num_threads(), flush=True)\n    return tiny.data(id)\n"
    )
    site.wire(tiny(2, epochs=1, threads=None) | {"data": {"source": "counting.py:data"}})
    for node in [site.node(id, prepare=_have_four_cores) for id in (1, 2)]:
        assert "threads 2" in node.wait().stdout
    assert "threads 2" in site.launch(out="launched", prepare=_have_four_cores).stderr
    assert site.models() == site.models("launched")


def _terminate_as_windows_does():
    BaseProcess.terminate = BaseProcess.kill


def test_nodes_are_stopped_without_terminate_and_so_have_time_to_save(site):
    site.write(tiny(2, epochs=10**6))
    launch = site.start_launch(prepare=_terminate_as_windows_does)
    site.reaches(1, 5)
    launch.signal(signal.SIGTERM)
    launch.wait(1)
    assert site.record(1)["rounds"] >= 4


@pytest.mark.slow
def test_data_workers_in_spawned_nodes_give_the_bytes_of_forked_ones(site):
    (site / "own.py").write_text(
        "import tiny\ndef data(id):\n    class Rows(list):\n        pass\n    return tuple(map(Rows, tiny.data(id)))\n"
    )
    site.write(tiny(2, epochs=1) | {"data": {"source": "own.py:data", "workers": 1}})
    site.launch(out="forked")
    site.launch(env={"DIFFFL_SPAWN": "1"}, fresh=True)
    assert site.models() == site.models("forked")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="mounting needs root on Linux")
def test_a_bootstrap_that_times_out_leaves_no_mount_to_delete_through(tmp_path):
    if subprocess.run(["unshare", "--mount", "--pid", "--fork", "true"], check=False).returncode:
        pytest.skip("cannot make a mount namespace")
    for name in ("precious", "target"):
        (tmp_path / name).mkdir()
    (tmp_path / "precious/file").touch()
    script = 'cd "$0" && mount --bind precious target && touch target/mounted && sleep 100'
    with pytest.raises(subprocess.TimeoutExpired):
        stand_in.run_with_own_mounts("sh", "-c", script, tmp_path, seconds=1)
    assert (tmp_path / "precious/mounted").exists()
    assert not list((tmp_path / "target").iterdir())
