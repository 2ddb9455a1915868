"""The training loop. There is only this one."""

from difffl.node.learning.evaluator import Evaluator
from difffl.node.learning.learner import Learner
from difffl.node.peer import Peer
from difffl.node.runtime.checkpointer import Checkpointer


def train(peer: Peer, learner: Learner, evaluator: Evaluator, checkpointer: Checkpointer) -> None:
    """Runs from wherever the parts stand to the last round. `checkpointer.pause` may save them, or stop the run."""

    def test_if_due() -> None:
        if epoch := checkpointer.untested_epoch():
            with checkpointer.timing("testing"):
                scores = evaluator.test(checkpointer.pause)
            checkpointer.record_epoch(epoch, scores)

    with peer:
        test_if_due()
        while peer.round <= peer.rounds:
            with checkpointer.timing("training"):
                for _ in learner.adapt(peer.round, peer.before_step):
                    peer.after_step(learner.steps)
                    checkpointer.pause()
            with checkpointer.timing("exchanging"):
                peer.exchange(learner.step_size(peer.round))
            test_if_due()
        # Still inside: the neighbours stay until we leave, in case we die and need their last snapshots again.
        checkpointer.finish()
