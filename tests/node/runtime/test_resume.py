"""Stopping a whole run, and continuing it."""

import random
import resource
import signal
import subprocess
from functools import partial

import pytest
from safetensors.torch import load
from support import tiny, wait_for

import difffl

# Momentum, BatchNorm, dropout and random augmentation all have state that a checkpoint must carry.
STATEFUL = """
import random, numpy, tiny, torch
def model():
    return torch.nn.Sequential(torch.nn.BatchNorm1d(8), tiny.model())
class Noisy(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples = samples
    def __len__(self):
        return len(self.samples)
    def __getitem__(self, at):
        x, y = self.samples[at]
        return x + (random.random() + numpy.random.rand() + torch.rand(1)) / 10, y
def data(id):
    return tuple(map(Noisy, tiny.data(id)))
"""


def stateful(site, **training):
    (site / "stateful.py").write_text(STATEFUL)
    document = tiny(4, optimizer_arguments={"momentum": 0.9}, step_size=0.02, **training)
    site.write(document | {"model": "stateful.py:model", "data": {"source": "stateful.py:data"}})


def learning_curves(site, out):
    return [[(line["epoch"], line["loss"], line["weights"]) for line in site.metrics(id, out)] for id in "1234"]


def is_stopped(site, id):
    return not (site / f"run/nodes/{id}/pid").exists()


@pytest.mark.usefixtures("every_method")
@pytest.mark.slow
def test_a_run_stopped_again_and_again_ends_with_the_bytes_of_one_never_stopped(site):
    stateful(site, epochs=40, local_steps=8)
    for stop, round in enumerate([2, 11, 23, 34, 47, 60]):
        held, neighbour = [(1, 2), (2, 3), (3, 4), (4, 3)][stop % 4]
        site.forget_rounds()
        site.hold(held, round)
        launch = site.start_launch()
        site.reaches(held, round)
        launch.press_ctrl_c() if stop % 2 else launch.signal(signal.SIGTERM)
        # The launcher passes SIGTERM on in its own time, and the run must not end before that.
        wait_for(partial(is_stopped, site, neighbour), f"node {neighbour} to stop")
        site.release(held, round)
        assert "--out run continues the run" in launch.wait(130 if stop % 2 else 1).stderr
        assert site.result()["status"] == "interrupted"
        assert site.record(held)["rounds"] == round - 1
    site.launch()
    site.launch(out="never stopped")
    assert site.models() == site.models("never stopped")
    assert learning_curves(site, "run") == learning_curves(site, "never stopped")
    assert {(each["restarts"], each["missed_rounds"]) for each in site.result()["nodes"].values()} == {(0, 0)}


@pytest.mark.usefixtures("every_method")
def test_more_epochs_continue_a_finished_run(site):
    stateful(site, epochs=6)
    site.launch("--set", "training.epochs=2")
    site.launch()
    assert site.rounds_begun(1).count(1) == 1
    site.launch(out="at once")
    assert site.models() == site.models("at once")


def test_epochs_that_were_raised_too_far_can_come_down_to_what_is_still_ahead(site):
    site.write(tiny(2, epochs=10))
    site.launch("--set", "training.epochs=2")
    site.hold(1, 9)
    launch = site.start_launch("--set", "training.epochs=1000000")
    site.reaches(1, 9)
    launch.press_ctrl_c()
    site.release(1, 9)
    launch.wait(130)
    with pytest.raises(difffl.Mistake, match="continue the run"):
        difffl.load_model(site / "run")
    site.launch("--set", "training.epochs=3", status=2)
    site.launch()
    site.launch(out="at once")
    assert site.models() == site.models("at once")


@pytest.mark.usefixtures("every_method")
@pytest.mark.slow
def test_after_kill_9_of_everything_the_run_continues_with_no_epoch_listed_twice(site):
    stateful(site, epochs=150, checkpoint_seconds=0.1)
    site.hold(1, 300)
    rng = random.Random(0)
    for round in sorted(rng.sample(range(20, 280), 6)):
        site.forget_rounds()
        launch = site.start_launch()
        site.reaches(rng.choice("1234"), round)
        launch.kill_all()
    site.release(1, 300)
    site.forget_rounds()
    site.launch()
    assert site.rounds_begun(2)[0] > 100
    for id in "1234":
        epochs = [line["epoch"] for line in site.metrics(id)]
        assert epochs == sorted(set(epochs))
        assert epochs[-1] == 150
    assert site.result()["status"] == "finished"


def test_checkpoints_follow_the_timer_even_within_a_long_round(site):
    site.write(tiny(1, local_steps=10**9, checkpoint_seconds=0.2))
    site.start_launch()
    wait_for((site / "run/nodes/1/checkpoint.previous.safetensors").exists, "two checkpoints")
    assert site.rounds_begun(1) == [1]


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-900] + b"?" + data[-899:]])
@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(site, damage):
    site.write(tiny(1, checkpoint_seconds=0))
    site.launch(out="undamaged")
    site.launch("--set", "training.epochs=2")
    latest, previous = (site / f"run/nodes/1/checkpoint{kind}.safetensors" for kind in ("", ".previous"))
    latest.write_bytes(damage(latest.read_bytes()))
    whole = previous.read_bytes()
    previous.write_bytes(b"")
    refused = site.launch(status=1).stderr
    assert "checkpoint.safetensors is damaged" in refused
    assert "Traceback" not in refused
    previous.write_bytes(whole)
    assert "continuing from the checkpoint before it" in site.launch().stderr
    assert site.models() == site.models("undamaged")
    assert [line["epoch"] for line in site.metrics(1)] == [1, 2, 3, 4, 5]


def _limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_checkpoint_that_cannot_be_written_loses_no_earlier_one(site):
    site.write(tiny(2))
    site.launch("--set", "training.epochs=2")
    checkpoint = site / "run/nodes/1/checkpoint.safetensors"
    before = checkpoint.read_bytes()
    refused = site.launch(status=1, prepare=partial(_limit_file_size, len(before) - 100)).stderr
    assert "checkpoint.safetensors: File too large" in refused
    assert checkpoint.read_bytes() == before


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_run_continues_once_there_is_room(site):
    (disk := site / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        site.write(tiny(2, checkpoint_seconds=0))
        site.hold(1, 5)
        launch = site.start_launch(out="disk/run")
        site.reaches(1, 5)
        wait_for(lambda: site.record(2, "disk/run")["rounds"] == 4, "node 2")
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(2**20))
        site.release(1, 5)
        assert "No space left on device" in launch.wait(1).stderr
        assert "Traceback" not in launch.stderr
        (disk / "filler").unlink()
        site.launch(out="disk/run")
        assert site.rounds_begun(1).count(1) == 1
        site.launch(out="roomy")
        assert site.models("disk/run") == site.models("roomy")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.usefixtures("every_method")
def test_a_layer_that_is_unfrozen_during_the_run_is_averaged_and_survives_a_stop(site):
    (site / "thawing.py").write_text(
        "import tiny\n"
        "def model():\n"
        "    global made\n"
        "    made = tiny.model()\n"
        "    made[0].requires_grad_(False)\n"
        "    return made\n"
        "def schedule(round, rounds):\n"
        "    made[0].requires_grad_(round >= 3)\n"
        "    return 1.0\n"
    )
    site.write(
        tiny(2, schedule="thawing.py:schedule", optimizer="adam", step_size=0.01) | {"model": "thawing.py:model"}
    )
    site.launch(out="undisturbed")
    site.launch("--set", "training.epochs=1")
    frozen = load(site.models()["1"])["0.weight"]
    for epochs in (2, 5):
        site.launch("--set", f"training.epochs={epochs}")
    assert site.models() == site.models("undisturbed")
    first, second = (load(site.models()[id])["0.weight"] for id in "12")
    assert (first - second).norm() < (first - frozen).norm() / 20
