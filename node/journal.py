"""Keeps a running node's folder up to date: its metrics, checkpoints, status and final model."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from difffl.node.errors import Failure, Mistake
from difffl.node.files import replacing
from difffl.node.learning.learner import Learner
from difffl.node.peer import Peer
from difffl.node.stopping import Stop
from difffl.node.storage.checkpoints import load_checkpoint, save_checkpoint
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.metrics import Line, MetricsFile, Scores
from difffl.node.storage.record import Record
from difffl.node.storage.tensors import write_tensors

log = logging.getLogger(__name__)


class Journal:
    def __init__(
        self, folder: NodeFolder, record: Record, stop: Stop, model: nn.Module, learner: Learner, peer: Peer
    ) -> None:
        self._folder, self._record, self._stop = folder, record, stop
        self._model, self._learner, self._peer = model, learner, peer
        self._training = peer.topology.training
        self._metrics = MetricsFile(folder.metrics)
        self._tested_round = 0
        self._seconds = dict.fromkeys(("training", "exchanging", "testing", "saving"), 0.0)
        self._saved_at, self._saved_progress = time.monotonic(), self._progress()

    def resume(self) -> None:
        state = load_checkpoint(self._folder)
        if state:
            self._load_model(state["model"])
            self._learner.load_state_dict(state["learner"])
            self._peer.load_state_dict(state["peer"])
            if self._learner.progress[0] > self._peer.rounds:
                raise Mistake(f"the checkpoint is from round {self._learner.progress[0]}; raise training.epochs")
            self._tested_round, self._seconds = state["tested_round"], state["seconds"]
            self._saved_progress = self._progress()
            log.info("continuing after round %d", self._peer.round - 1)
        is_rerun = not state and self._folder.model.exists()  # It finished, and its checkpoints were deleted.
        if (last := self._metrics.last) and not is_rerun:
            # What was sent after the checkpoint has been sent all the same.
            self._peer.bytes_before |= Counter(last.bytes_sent_to)

    def pause(self) -> None:
        """Call only where the model, the learner and the peer agree with each other."""
        if self._stop.is_requested:
            self.save()
            self._stop.raise_if_requested()
        if time.monotonic() - self._saved_at >= self._training.checkpoint_seconds:
            self.save()

    def save(self) -> None:
        if self._progress() != self._saved_progress:
            with self.timing("saving"):
                self._metrics.flush()
                save_checkpoint(self._folder, self._state())
                self._folder.write_record(self.take_stock())
        self._saved_at, self._saved_progress = time.monotonic(), self._progress()

    def untested_epoch(self) -> int | None:
        round = self._peer.round - 1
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
            write_tensors(
                draft, {name: each for name, each in self._model.state_dict().items() if isinstance(each, Tensor)}
            )
        self.save()
        self._record.status = "degraded" if self._peer.attendance.missing else "finished"
        self._folder.write_record(self.take_stock())

    def take_stock(self) -> Record:
        record, attendance = self._record, self._peer.attendance
        record.rounds, record.bytes_sent = self._peer.round - 1, sum(self._peer.bytes_sent.values())
        record.missing, record.missed_by = attendance.missing, attendance.missed_by
        record.missed_rounds = attendance.missed_rounds
        return record

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started, counted = time.monotonic(), sum(self._seconds.values())
        yield
        nested = sum(self._seconds.values()) - counted
        self._seconds[activity] += time.monotonic() - started - nested

    def _progress(self) -> object:
        return self._peer.round, self._learner.progress, self._tested_round

    def _state(self) -> dict[str, Any]:
        return {
            "model": self._changing_state(),
            "learner": self._learner.state_dict(),
            "peer": self._peer.state_dict(),
            "tested_round": self._tested_round,
            "seconds": self._seconds,
        }

    def _changing_state(self) -> dict[str, Any]:
        """Without the frozen parameters, which the model's function makes again."""
        state = self._model.state_dict(keep_vars=True)
        return {name: each for name, each in state.items() if not isinstance(each, nn.Parameter) or each.requires_grad}

    def _load_model(self, saved: dict[str, Any]) -> None:
        try:
            if differing := saved.keys() ^ self._changing_state().keys():
                raise RuntimeError(f"only one of them has {min(differing)}")
            self._model.load_state_dict(saved, strict=False)
        except RuntimeError as error:
            raise Failure(f"the checkpoint in {self._folder.path} is of another model: {error}") from None
