"""Keeps a running node's folder up to date: its metrics, checkpoints, status and final model."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from difffl.node.common.files import replacing
from difffl.node.errors import Mistake, listing
from difffl.node.learning.learner import Learner
from difffl.node.learning.summaries import Scores
from difffl.node.peer import Peer
from difffl.node.runtime.signals import Stop
from difffl.node.storage.checkpoints import drop_kept_checkpoints, go_back_to, load_checkpoint, save_checkpoint
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.inputs import imported_code
from difffl.node.storage.metrics import Line, MetricsLog
from difffl.node.storage.record import Inputs, Record
from difffl.node.storage.weights import ChangingState, write_model

log = logging.getLogger(__name__)


class Checkpointer:
    """Saves a node as it goes, and puts it back where its folder left off."""

    def __init__(
        self, folder: NodeFolder, record: Record, stop: Stop, model: nn.Module, learner: Learner, peer: Peer
    ) -> None:
        self._folder, self._record, self._stop = folder, record, stop
        self._model, self._learner, self._peer = model, learner, peer
        self._training = peer.topology.training
        self._metrics = MetricsLog(folder.metrics)
        self._changing = ChangingState(model)
        self._tested_round = 0
        self._steps, self._resumed_round = learner.steps, 0
        self._seconds = dict.fromkeys(("training", "exchanging", "testing", "saving"), 0.0)
        self._saved_at, self._saved_progress = time.monotonic(), self._progress()

    def resume(self, inputs: Inputs, new_data: list[str]) -> None:
        """`new_data` names those of the `inputs` that have changed since the node last ran."""
        record, peer = self._record, self._peer
        go_back_to(self._folder, peer.rounds)
        state = load_checkpoint(self._folder)
        if state:
            self._load(state)
            log.info("continuing after round %d", peer.round - 1)
        is_rerun = not state and self._folder.model.exists()  # It finished, and its checkpoints were deleted.
        if (last := self._metrics.last) and not is_rerun:
            # What was sent after the checkpoint has been sent all the same.
            peer.bytes_before |= Counter(last.bytes_sent_to)
        if not state:
            record.new_data_rounds = []
        elif new_data:
            if peer.round > peer.rounds:
                raise Mistake(f"its data has changed, and no round is left to learn it in: {listing(new_data, 4)}")
            log.warning("going on in round %d with data that has changed: %s", peer.round, listing(new_data, 4))
            record.new_data_rounds = sorted({*record.new_data_rounds, peer.round})
        if peer.round <= peer.rounds:
            record.status, record.is_released = "interrupted", False
        record.inputs = inputs

    def pause(self) -> None:
        """Call only where the model, the learner and the peer agree with each other."""
        if self._stop.is_requested:
            self.save()
            self._stop.raise_if_requested()
        if time.monotonic() - self._saved_at >= self._training.checkpoint_seconds:
            self.save()

    def save(self) -> None:
        if self._progress() != self._saved_progress:
            self._save()
        self._saved_at, self._saved_progress = time.monotonic(), self._progress()

    def untested_epoch(self) -> int | None:
        """Call it between rounds."""
        round = self._peer.round - 1
        self._keep_a_neighbours_end(round)
        if round >= self._resumed_round:
            self._learner.steps = self._steps
        return self._training.epoch_to_test(round) if round > self._tested_round else None

    def record_epoch(self, epoch: int, scores: Scores) -> None:
        peer, sent = self._peer, self._peer.bytes_sent
        self._tested_round = peer.round - 1
        line = Line(
            epoch=epoch,
            round=self._tested_round,
            **dict(scores),
            bytes_sent=sum(sent.values()),
            bytes_sent_to=sent,
            weights=peer.weights,
            missing=peer.attendance.missing,
            missed_rounds=peer.attendance.missed_rounds,
            left_out=peer.attendance.left_out,
            seconds={activity: round(seconds, 4) for activity, seconds in self._seconds.items()},
        )
        self._metrics.add(line)
        peer.show(scores.accuracy)
        log.info("epoch %d of %d: %s", epoch, self._training.epochs, scores.headline())

    def finish(self) -> None:
        with replacing(self._folder.model) as draft:
            write_model(draft, self._model)
        self.save()
        record = self.take_stock()
        record.status, record.seals = "degraded" if record.shortfall else "finished", self._folder.seals()
        self._folder.write_record(record)
        drop_kept_checkpoints(self._folder)

    def take_stock(self) -> Record:
        record, attendance = self._record, self._peer.attendance
        record.rounds, record.bytes_sent = self._peer.round - 1, sum(self._peer.bytes_sent.values())
        record.missing, record.missed_by = attendance.missing, attendance.missed_by
        record.missed_rounds = attendance.missed_rounds
        record.unlearned_rounds = attendance.unlearned_rounds if attendance.is_unlearned else 0
        return record

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started, counted = time.monotonic(), sum(self._seconds.values())
        yield
        nested = sum(self._seconds.values()) - counted
        self._seconds[activity] += time.monotonic() - started - nested

    def _progress(self) -> object:
        return self._peer.round, self._learner.progress, self._tested_round

    def _keep_a_neighbours_end(self, round: int) -> None:
        """The next step leaves this round's model behind, which is the final one if our own epochs are too many."""
        if round < self._learner.progress[0] or round == self._peer.rounds:
            return
        if ending := [id for id, last in self._peer.last_rounds.items() if last == round]:
            epochs = round // self._training.rounds_per_epoch
            text = "the run of %s ends here; to end with it, stop this node and set training.epochs to %d"
            log.warning(text, listing(ending), epochs)
            self._save(self._folder.checkpoint_after(round))

    def _save(self, file: Path | None = None) -> None:
        with self.timing("saving"):
            if inputs := self._record.inputs:  # Some modules are imported only in training.
                inputs.code = imported_code(self._peer.topology) | inputs.code
            self._metrics.flush()
            self._record.is_within_round = self._learner.progress[0] >= self._peer.round
            save_checkpoint(self._folder, self._state(), self.take_stock(), file)
            self._folder.write_record(self._record)

    def _state(self) -> dict[str, Any]:
        return self._changing.state_dict() | {
            "learner": self._learner.state_dict(),
            "peer": self._peer.state_dict(),
            "steps": self._learner.steps,
            "metrics": self._metrics.contents(),
            "tested_round": self._tested_round,
            "seconds": self._seconds,
        }

    def _load(self, state: dict[str, Any]) -> None:
        try:
            self._changing.load_state_dict(state)
        except RuntimeError as error:
            raise Mistake(f"the checkpoint in {self._folder.path} is of another model: {error}") from None
        self._learner.load_state_dict(state["learner"])
        self._peer.load_state_dict(state["peer"])
        if self._learner.progress[0] > self._peer.rounds:
            raise Mistake(f"the checkpoint is from round {self._learner.progress[0]}; raise training.epochs")
        # A round that was begun keeps its count of steps, even if there are more rows now.
        self._learner.steps, self._resumed_round = state.get("steps", self._steps), self._learner.progress[0]
        self._metrics.restore(state.get("metrics", b""))
        # A test whose line is lost is done again.
        self._tested_round = min(state["tested_round"], self._metrics.last.round if self._metrics.last else 0)
        self._seconds = state["seconds"]
        self._saved_progress = self._progress()
