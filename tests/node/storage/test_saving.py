"""All of a model's state reaches its checkpoints and its saved file, and nothing is pickled."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from torch import nn

import difffl
from difffl.node.storage.tensors import read_tree, write_tree
from difffl.node.storage.weights import ChangingState, read_model, write_model

KEEPING = """
import copy, tiny, torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = tiny.model()
        self.average = copy.deepcopy(self.net).requires_grad_(False)
        self.calls = 0
    def forward(self, x):
        if not self.training:
            return self.average(x)
        self.calls += 1
        for mean, now in zip(self.average.parameters(), self.net.parameters()):
            mean.data.lerp_(now.data, 1 / self.calls)
        return self.net(x)
    def get_extra_state(self):
        return {"calls": self.calls}
    def set_extra_state(self, state):
        self.calls = state["calls"]
def compiled():
    return torch.compile(tiny.model(), backend="eager")
"""


def test_an_ema_copy_and_extra_state_survive_a_stop(site):
    (site / "keeping.py").write_text(KEEPING)
    site.write(tiny(1, local_steps=3) | {"model": "keeping.py:Model"})
    site.launch("--set", "training.epochs=2")
    site.launch()
    site.launch(out="at once")
    assert site.models() == site.models("at once")
    assert difffl.load_model(site / "run").calls == 30


@pytest.mark.slow
def test_a_compiled_model_is_continued_and_saved_as_the_plain_one(site):
    (site / "keeping.py").write_text(KEEPING)
    site.write(tiny(2) | {"model": "keeping.py:compiled"})
    site.launch("--set", "training.epochs=2")
    site.launch()
    site.launch("--set", "model=tiny.py:model", out="plain")
    assert site.models() == site.models("plain")
    assert not difffl.load_model(site / "run").training


class Holder(nn.Linear):
    def __init__(self, graph=None, extra=None):
        super().__init__(2, 2)
        self.register_buffer("graph", graph)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def through_the_model_file(one, other, file):
    write_model(file, one)
    read_model(file, other)


def through_a_checkpoint(one, other, file):
    write_tree(file, ChangingState(one).state_dict(), 2, {})
    ChangingState(other).load_state_dict(read_tree(file, 2))


both_ways = pytest.mark.parametrize("carry", [through_the_model_file, through_a_checkpoint])


@both_ways
@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_stays_sparse(carry, layout, tmp_path):
    dense = torch.eye(500).roll(3, 0) + torch.eye(500)
    one, other = Holder(dense.to_sparse(layout=layout)), Holder(torch.eye(500).to_sparse(layout=layout))
    carry(one, other, tmp_path / "file")
    assert other.graph.layout == layout
    assert torch.equal(other.graph.to_dense(), dense)
    assert (tmp_path / "file").stat().st_size < 30_000


@both_ways
def test_extra_state_comes_back_with_its_types(carry, tmp_path):
    plain = {"name": "ü", 3: (1, [2.5, None, True]), (1, 2): {"b", "a"}, "large": -(2**80), "raw": b"\0"}
    one, other = Holder(extra=[plain, torch.arange(3), np.ones(2, "int8")]), Holder()
    carry(one, other, tmp_path / "file")
    assert other.extra[0] == plain
    assert torch.equal(other.extra[1], torch.arange(3))
    np.testing.assert_array_equal(other.extra[2], np.ones(2, "int8"), strict=True)


def test_state_that_would_need_a_pickle_is_refused_before_training():
    with pytest.raises(difffl.Mistake, match="cannot save a range"):
        ChangingState(Holder(extra=range(3)))


def test_a_checkpoint_leaves_out_only_the_frozen_parameters_that_never_changed():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    changing = ChangingState(model)
    assert list(changing.state_dict()["model"]) == ["1.weight", "1.bias"]
    model[0].bias.data += 1
    model[1].bias.requires_grad_(False)
    assert list(changing.state_dict()["model"]) == ["0.bias", "1.weight", "1.bias"]


def test_a_checkpoint_is_refused_where_the_frozen_parameters_are_now_made_otherwise():
    one, other = (nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)) for _ in range(2))
    with pytest.raises(RuntimeError, match=r"the frozen parameter 0\.weight was made with other values"):
        ChangingState(other).load_state_dict(ChangingState(one).state_dict())


def test_a_compiled_part_leaves_no_trace_in_the_saved_names(tmp_path):
    compiled, plain = nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager")), nn.Sequential(nn.Linear(2, 2))
    write_model(tmp_path / "file", compiled)
    plain.load_state_dict(load_file(tmp_path / "file"))
    compiled[0].bias.data += 1
    read_model(tmp_path / "file", compiled)
    assert torch.equal(compiled[0].bias, plain[0].bias)
