"""Neighbours compare facts about their data before round 1."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tiny
from tasks import tiny as task

from difffl.node.errors import Mistake
from difffl.node.link.protocol.frames import TOPIC_BYTES, Header, decode, encode
from difffl.node.link.protocol.messages import Hello, Status
from difffl.node.link.protocol.profile import DataProfile
from difffl.node.peer import Peer

MANY = tuple(f"species {number}" for number in range(20_000))


def hello_of(profile):
    status = Status(1, 1, False, None, False, False, False)
    return encode(bytes(TOPIC_BYTES), Header(status, Hello({}, 1, 1.0, profile.summary)))


def refusal(ours, theirs):
    return decode([hello_of(theirs)]).hello.refusal({}, ours)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (("cat", "dog"), ("dog", "cat"), 'label 0 is "cat" here and "dog" there'),
        (("cat", "dog", "fox"), ("cat", "fox"), 'there are 3 here and 2 there, and label 1 is "dog" here and "fox"'),
        (("cat", "dog", "fox"), ("cat", "dog"), 'label 2 is "fox" here and missing there'),
        (("cat", "dog"), ("cat", "dog", "fox"), 'label 2 is missing here and "fox" there'),
        (("cat",), ("\x1b[2J\udcff",), 'label 0 is "cat" here and "?[2J?" there'),
        (MANY, MANY[:5000] + MANY[5001:], 'label 5719 is "species 5719" here and "species 5720" there'),
        (MANY, (*MANY[:5000], "other", *MANY[5001:]), "both have 20,000, but not under the same names"),
    ],
    ids=range(7),
)
def test_class_lists_that_differ_are_told_apart_with_an_example(ours, theirs, expected):
    assert expected in refusal(DataProfile(ours), DataProfile(theirs))
    assert len(hello_of(DataProfile(theirs))) < 500


def test_a_fact_counts_only_where_both_have_it():
    whole = DataProfile(("caf\u00e9", "dog"), 255.0)
    others = [DataProfile(), DataProfile(("cafe\u0301", "dog")), whole]
    for other in others + [DataProfile(scale=scale) for scale in (0.0, float("nan"), float("inf"))]:
        assert refusal(whole, other) == refusal(other, whole) == ""


def test_scales_are_refused_only_where_they_are_far_apart_and_leave_the_node_rounded():
    for scale in (1e-3 * 1.1**step for step in range(150)):
        assert not refusal(DataProfile(scale=scale), DataProfile(scale=15.9 * scale))
        assert '"data": {"check_scales": false}' in refusal(DataProfile(scale=32.1 * scale), DataProfile(scale=scale))
    assert hello_of(DataProfile(scale=0.75)) == hello_of(DataProfile(scale=1.4))


def test_both_ends_stop_before_round_1_and_name_each_other(site):
    site.wire(tiny(2))

    def join(id, scale):
        key, profile = site / f"keys/{id}.key", DataProfile(scale=scale)
        peer = Peer(site / "net.json", id, task.model(), samples=1, key=key, profile=profile)
        with pytest.raises(Mistake) as caught, peer:
            pass
        return str(caught.value)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(join, "12", [0.5, 127.0])
    assert first.startswith("cannot train with 2: the inputs' scales differ: their root mean square is about 0.5 here")
    assert second.startswith("cannot train with 1:")
