"""The local steps are those of a plain PyTorch loop."""

import copy
import pickle

import psutil
import pytest
import torch
from support import is_gone, tiny, wait_for
from tasks_in_process import Alone
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import difffl
from difffl.node.data.batches import Batches
from difffl.node.errors import Mistake
from difffl.node.learning.devices import PortablePool, claim_device, move_model


def rows():
    torch.manual_seed(0)
    return torch.randn(8, 4), torch.arange(8) % 3


def plain_loop(model, optimizer, inputs, labels, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def test_all_that_is_not_frozen_is_in_training_mode_also_after_a_test():
    def block():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).eval()

    pretrained, frozen, adapted = block(), block(), block()
    difffl.freeze(frozen)
    difffl.freeze(adapted)
    adapted.append(nn.Linear(4, 3))
    node = Alone(nn.Sequential(pretrained, frozen, adapted), rows())
    for _ in range(2):
        modes = [[layer.training for layer in each] for each in (pretrained, frozen, adapted)]
        assert modes == [[True] * 3, [False] * 3, [True, False, True, True]]
        node.scores()


def test_a_models_own_train_method_is_called_after_each_test():
    class Merging(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    Alone(model := Merging(4, 3), rows()).scores()
    assert not model.is_merged


@pytest.mark.parametrize(("name", "kind"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam)])
def test_step_hooks_see_the_gradients(name, kind):
    def clip(optimizer, *_):
        norms.append(nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01).item())

    data, norms, steps = rows(), [], []
    theirs = copy.deepcopy(ours := nn.Linear(4, 3))
    with register_optimizer_step_pre_hook(clip), register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        Alone(ours, data, optimizer=name, step_size=0.1).train(4)
        plain_loop(theirs, kind(theirs.parameters(), 0.1), *data, steps=4)
    assert len(steps) == 8
    assert norms[:4] == pytest.approx(norms[4:])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_lbfgs_gets_its_closure():
    node = Alone(nn.Linear(4, 3), rows(), optimizer="lbfgs", step_size=0.5)
    assert node.scores().loss > 2 * node.train(2).scores().loss


@pytest.mark.parametrize(("name", "kind"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam)])
def test_a_layer_that_is_unfrozen_later_trains_and_its_optimizer_state_is_kept(name, kind):
    data = rows()
    theirs = copy.deepcopy(ours := nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)))
    node, optimizer = Alone(ours, data, optimizer=name, step_size=0.1), kind(theirs.parameters(), 0.1)
    resumed = Alone(copy.deepcopy(ours), data, optimizer=name, step_size=0.1)
    for _ in range(2):
        node.train(2)
        plain_loop(theirs, optimizer, *data, steps=2)
        for model in (ours, theirs, resumed.task.model):
            model.requires_grad_()
    resumed.task.model.load_state_dict(ours.state_dict())
    resumed.learner.load_state_dict(node.learner.state_dict())
    resumed.train(2)
    plain_loop(theirs, optimizer, *data, steps=2)
    torch.testing.assert_close(resumed.task.model.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("sides", [(8, 8), (13, 29), (7, 100)])
def test_the_pooling_for_gpus_is_torchs(sides):
    images = torch.randn(2, 3, *sides)
    torch.testing.assert_close(PortablePool((7, 5)).by_products(images), nn.AdaptiveAvgPool2d((7, 5))(images))


def test_a_float64_model_is_refused_on_mps():
    with pytest.raises(Mistake, match="has no float64, which the model uses for weight"):
        move_model(nn.Linear(1, 1).double(), torch.device("mps"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_cuda_node_sets_its_device_and_asks_for_deterministic_kernels():
    last = torch.cuda.device_count() - 1
    claim_device(f"cuda:{last}")
    assert (torch.cuda.current_device(), torch.are_deterministic_algorithms_enabled()) == (last, True)


def test_a_data_set_with_a_lambda_can_be_sent_to_a_spawned_worker():
    class Doubled:
        change = staticmethod(lambda at: 2 * at)

        def __getitem__(self, at):
            return self.change(at), at

    assert pickle.loads(pickle.dumps(Batches(Doubled())))[[1, 2]][0].tolist() == [2, 4]


def test_spawned_nodes_have_data_workers(site):
    (site / "local.py").write_text(
        "import tiny, torch\ndef data(id):\n    class Own(torch.utils.data.Subset):\n        pass\n"
        "    return [Own(each, range(len(each))) for each in tiny.data(id)]\n"
    )
    site.write(tiny(1, epochs=2) | {"data": {"source": "local.py:data"}})
    site.launch()
    site.launch("--set", "data.workers=1", out="spawned", env={"DIFFFL_SPAWN": "1"})
    assert site.models() == site.models("spawned")


def test_check_takes_a_lazy_model(site):
    (site / "lazy.py").write_text("import torch\ndef model():\n    return torch.nn.LazyLinear(3)\n")
    site.write(tiny(2) | {"model": "lazy.py:model"})
    assert "add --id" in site.run("difffl", "check", "net.json").stdout
    assert "27 shared numbers" in site.run("difffl", "check", "net.json", "--id", "1").stdout


STUCK = """
import os, pathlib, threading, tiny, torch
class Stuck(torch.utils.data.Subset):
    def __getitems__(self, indices):
        if torch.utils.data.get_worker_info() and tiny.last_round:
            pathlib.Path(f"worker-{os.getpid()}").touch()
            threading.Event().wait(200)
        return super().__getitems__(indices)
    def __getitem__(self, at):
        return super().__getitem__(at)
def data(id):
    return [Stuck(each, range(len(each))) for each in tiny.data(id)]
"""


def test_a_second_ctrl_c_ends_data_workers_that_are_stuck(site):
    (site / "stuck.py").write_text(STUCK)
    site.write(tiny(1) | {"data": {"source": "stuck.py:data", "workers": 2}})
    run = site.start_launch()
    wait_for(lambda: len(list(site.folder.glob("worker-*"))) == 2, "the workers")
    workers = [psutil.Process(int(each.name.partition("-")[2])) for each in site.folder.glob("worker-*")]
    run.press_ctrl_c()
    run.says("Ctrl-C again does not wait").press_ctrl_c()
    assert "Traceback" not in run.wait(130).stderr
    wait_for(lambda: all(map(is_gone, workers)), "the workers to end", seconds=20)
