"""Launches what an experiment still lacks, one run after another."""

import time
from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean

from difffl.launcher.backends.base import Run
from difffl.launcher.backends.local.backend import LocalBackend
from difffl.launcher.experiment.plan import VARIANTS, Experiment, Trial
from difffl.launcher.run.display import plain_console
from difffl.launcher.run.launching import is_over, launch_run
from difffl.launcher.run.results import Result, gather
from difffl.node.common.files import writing
from difffl.node.config.identity import run_identity
from difffl.node.errors import Failure, Mistake, Occupied
from difffl.node.runtime.signals import Stop
from difffl.node.storage.folder import NodeFolder, locked, refuse_other_files
from difffl.node.storage.inputs import changes


def pending_trials(experiment: Experiment) -> list[Trial]:
    """Refuses a folder that holds anything else."""
    if not (experiment.folder / VARIANTS).is_dir():
        refuse_other_files(experiment.folder)
    return [trial for trial in experiment.trials() if not _is_over(trial)]


def _is_over(trial: Trial) -> bool:
    try:
        return is_over(Run(trial.topology, run_identity(trial.topology), trial.folder)) or _would_diverge_again(trial)
    except Occupied as error:
        raise Occupied(error.cause, f"Rename the variant, or delete {trial.folder.parent}") from None


def honest_result(trial: Trial) -> Result:
    topology = trial.topology
    honest = [id for id in topology.running if id not in (topology.algorithm.liars or ())]
    return gather(trial.folder, honest or topology.running, topology.training.epochs)


def has_diverged(trial: Trial) -> bool:
    records = (NodeFolder(trial.folder, id).recover_record() for id in trial.topology.running)
    return any(record and record.has_diverged for record in records)


def _would_diverge_again(trial: Trial) -> bool:
    records = {id: NodeFolder(trial.folder, id).recover_record() for id in trial.topology.running}
    found = (changes(trial.topology, id, each.inputs) for id, each in records.items() if each and each.inputs)
    return has_diverged(trial) and not any(each.code or each.data for each in found)


def run_trials(experiment: Experiment, pending: Sequence[Trial], stop: Stop) -> None:
    """A run that fails does not stop the others. A mistake does, since it would spoil every seed."""
    console, total = plain_console(stderr=True), len(experiment.seeds) * len(experiment.variants)
    console.print(f"{experiment.file}: {total - len(pending)} of {total} runs are done", soft_wrap=True)
    seconds: dict[str, list[float]] = {}
    with locked(experiment.folder):
        with writing(experiment.folder):
            (experiment.folder / VARIANTS).mkdir(exist_ok=True)
        for at, trial in enumerate(pending, 1):
            name, started = f"{trial.variant}, seed {trial.topology.seed}", time.monotonic()
            try:
                news, failure = _launch(trial, stop, is_quiet=not console.is_interactive)
            except Mistake as mistake:
                raise Mistake(f"{name}: {mistake}") from None
            if stop.is_requested:
                return
            seconds.setdefault(trial.variant, []).append(time.monotonic() - started)
            left = f", about {_time_for(pending[at:], seconds)} left" if pending[at:] else ""
            place = f"[{total - len(pending) + at}/{total}]"
            console.print(f"{place} {name}: {news}  ({seconds[trial.variant][-1]:.0f} s{left})", soft_wrap=True)
            if failure:
                console.print(str(failure), soft_wrap=True)


def _launch(trial: Trial, stop: Stop, is_quiet: bool) -> tuple[str, Failure | None]:
    backend = LocalBackend(stop)
    result, failure = launch_run(trial.topology, trial.folder, backend, is_quiet), backend.failure
    if isinstance(failure, Mistake):
        raise failure
    if not (result.is_complete or has_diverged(trial)):
        return result.status, failure
    _drop_checkpoints(trial)
    return (honest_result(trial).headline(), None) if result.is_complete else ("diverged", failure)


def _drop_checkpoints(trial: Trial) -> None:
    """They are four fifths of a run folder. Given more epochs, the run starts afresh and ends with the same bytes."""
    with writing(trial.folder):
        for file in trial.folder.glob("nodes/*/checkpoint*.safetensors"):
            file.unlink()


def _time_for(trials: Sequence[Trial], seconds: dict[str, list[float]]) -> timedelta:
    means = {variant: fmean(each) for variant, each in seconds.items()}
    usual = fmean(means.values())
    return timedelta(seconds=round(sum(means.get(trial.variant, usual) for trial in trials)))
