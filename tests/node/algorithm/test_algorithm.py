import math
import os
import subprocess
import sys

import pytest
import torch

from difffl.node.algorithm.strategies.base import Strategy
from difffl.node.algorithm.strategies.consensus import Consensus
from difffl.node.algorithm.vectors import dot, weighted_sum
from difffl.node.algorithm.weights import Adaptive, Constant, Contribution, angles, apply_rule
from difffl.node.errors import Mistake

PSI = [(1, 2, 3), (2, 0, 1), (0, 1, 5)]
DELTAS = [[(1, 0, 0), (1, 1, 0), (-1, 1, 2)], [(0, 1, 1), (2, 0, 1), (1, -2, 0)]]
WORKED_EXAMPLE = {
    Strategy(): [
        [(1.256207, 0.753462, 0.831563), (0.006363, 0.477784, 0.515853), (0.961931, 0.528578, 3.076137)],
        [(1.359637, 0.532230, 0.850001), (0.003951, 0.546760, 0.449289), (1.097471, 0.457192, 2.805058)],
    ],
    Consensus(0.5): [
        [(0.914743, 0.656053), (0.187300, 0.812700), (0.687300, 1.406350, 3.625401)],
        [(0.700566, 0.664472), (0.391959, 0.608041), (0.891959, 1.304021, 3.216082)],
    ],
}


def heard(deltas, samples=(100, 200, 300), step_sizes=(0.1, 0.1, 0.2), dtype=torch.float32):
    vectors = (torch.tensor(each, dtype=dtype) for each in (PSI, deltas))
    return [Contribution(*each) for each in zip("abc", samples, step_sizes, *vectors, strict=True)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 5e-7), (torch.float32, 1.5e-6)])
@pytest.mark.parametrize("strategy", WORKED_EXAMPLE, ids=["diffusion", "consensus"])
def test_the_worked_example(strategy, dtype, tolerance):
    state, found = {}, []

    def weigh(contributions):
        nonlocal state, found
        found, state = apply_rule(Adaptive(5), contributions, state)
        return found

    for deltas, (mean_angles, weights, w) in zip(DELTAS, WORKED_EXAMPLE[strategy], strict=True):
        contributions = heard(deltas, dtype=dtype)
        assert strategy.combine(contributions[0], contributions, weigh).tolist() == pytest.approx(w, abs=tolerance)
        assert [mean for mean, _ in state.values()] == pytest.approx(mean_angles, abs=tolerance)
        assert found == pytest.approx(weights, abs=tolerance)


def test_constant_weights_follow_the_sample_counts():
    assert Constant()(heard(DELTAS[0]), {})[0] == pytest.approx([1 / 6, 2 / 6, 3 / 6])


def test_a_zero_norm_gives_a_right_angle():
    assert angles(heard([(0, 0, 0), (1, 0, 0), (2, 0, 0)])) == pytest.approx([math.pi / 2, 0, 0], abs=1e-3)
    assert angles(heard([(0, 0, 0)] * 3)) == [math.pi / 2] * 3
    assert angles(heard(DELTAS[0], step_sizes=(0, 0, 0))) == [math.pi / 2] * 3


@pytest.mark.parametrize("step_sizes", [(0, 0.1, 0), (1, 5e-324, 1)])
def test_a_step_size_of_zero_is_left_out_of_the_gradient_and_a_tiny_one_does_not_overflow(step_sizes):
    assert angles(heard(DELTAS[0], step_sizes=step_sizes)) == pytest.approx([math.pi / 4, 0, math.pi / 2], abs=1e-3)


def test_the_running_mean_counts_only_the_rounds_in_which_a_node_was_heard():
    first, second = heard(DELTAS[0]), heard(DELTAS[1])
    _, state = Adaptive(5)(first[:2], {})
    _, state = Adaptive(5)(second, state)
    assert state["c"] == (angles(second)[2], 1)
    assert state["a"] == (pytest.approx((angles(first[:2])[0] + angles(second)[0]) / 2), 2)


def test_a_large_gompertz_constant_does_not_overflow():
    weights, _ = Adaptive(10**6)(heard(DELTAS[0]), {})
    assert weights == pytest.approx([0, 0.4, 0.6])


@pytest.mark.parametrize("weights", [[1, 1, 1], [0.5, 0.5], [math.nan, 0, 1]])
def test_a_rule_whose_weights_are_wrong_is_refused(weights):
    with pytest.raises(Mistake, match="3 weights that sum to 1"):
        apply_rule(lambda heard, state: (weights, state), heard(DELTAS[0]), {})


def test_the_arithmetic_does_not_depend_on_where_a_frame_lies_in_memory():
    one, other = torch.randn(2, 100_003, generator=torch.Generator().manual_seed(0))
    shifted = [torch.empty(len(one) + 16)[offset : offset + len(one)].copy_(one) for offset in range(16)]
    assert len({dot(each, other) for each in shifted} | {dot(other, each) for each in shifted}) == 1
    assert len({weighted_sum([0.3, 0.7], [other, each]).numpy().tobytes() for each in shifted}) == 1


def test_a_long_model_gets_the_angles_and_the_sum_of_float64():
    deltas = torch.randn(3, 700_001, generator=torch.Generator().manual_seed(0)).cumsum(0)
    deltas[0, -1] = 500  # The last stretch is a short one.
    exact, shares = deltas.double(), torch.tensor([1, 2, 3], dtype=torch.float64) / 6
    found = angles([Contribution(str(at), at + 1, 0.1, each, each) for at, each in enumerate(deltas)])
    assert found == pytest.approx(torch.cosine_similarity(exact, shares @ exact).arccos().tolist(), abs=1e-5)
    torch.testing.assert_close(weighted_sum(shares.tolist(), list(deltas)), (shares @ exact).float())


def test_an_inner_product_does_not_depend_on_the_threads_of_the_blas():
    script = (
        "import numpy; from difffl.node.common.arrays import inner;"
        "print([inner(*pair) for pair in numpy.random.RandomState(0).randn(8, 2, 100_003)])"
    )
    environments = [os.environ | {"OPENBLAS_NUM_THREADS": count, "MKL_NUM_THREADS": count} for count in "12"]
    one, two = (subprocess.check_output([sys.executable, "-c", script], env=each, timeout=60) for each in environments)
    assert one == two
