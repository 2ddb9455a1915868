"""The training loop. There is only this one."""

from difffl.node.journal import Journal
from difffl.node.learning.learner import Learner
from difffl.node.learning.testing import Tester
from difffl.node.peer import Peer


def train(peer: Peer, learner: Learner, tester: Tester, journal: Journal) -> None:
    """Runs from wherever the parts stand to the last round. `journal.pause` may save them, or stop the run."""

    def test_if_due() -> None:
        if epoch := journal.untested_epoch():
            with journal.timing("testing"):
                scores = tester.test(journal.pause)
            journal.record_epoch(epoch, scores)

    with peer:
        test_if_due()
        while peer.round <= peer.rounds:
            with journal.timing("training"):
                for _ in learner.adapt(peer.round):
                    peer.after_step(learner.steps)
                    journal.pause()
            with journal.timing("exchanging"):
                peer.exchange(learner.step_size(peer.round))
            test_if_due()
        # Still inside: the neighbours stay until we leave, in case we die and need their last snapshots again.
        journal.finish()
