"""Timed trials on a storage that stays up."""

import math
from dataclasses import replace

from stoker.cluster import signals
from stoker.data.dealing import TooLittleData
from stoker.data.read_history import ReadHistory
from stoker.job.prepared_run import PreparedRun
from stoker.measurement import MIN_STEPS, Measurement
from stoker.record import Trial, Verdict
from stoker_analysis.diagnosis import diagnose

SPARE = 1.25  # data beyond what fed GPUs would read, since shards are uneven
RANK_BYTES = 150_000_000
RANKS_A_CORE = 16
RANKS_A_NODE = 256  # Slurm's default MaxTasksPerNode is 512


class Trials:
    def __init__(self, run: PreparedRun) -> None:
        self._run = run
        dataset = run.dataset
        self._history = ReadHistory(run.deal.catalog, run.settings.seed)
        self.sample_bytes: float = run.sample_bytes or (
            dataset.bytes / dataset.files if run.workload.samples_per_file == 1 else run.workload.sample_bytes
        )
        self.measured: dict[int, Measurement] = {}  # each size's worst
        self._most_with_data = math.inf

    def clients_can_run(self) -> int:
        settings = self._run.settings
        rank_bytes = RANK_BYTES + settings.read_threads * settings.read_bytes + 2 * settings.allreduce_bytes
        nodes = self._run.journal.record.nodes
        each = (
            min(n.cpus * RANKS_A_CORE, RANKS_A_NODE, n.memory_bytes * 3 // 4 // rank_bytes) for n in nodes
        )
        return max(1, min(each)) * len(nodes)

    def data_can_feed(self) -> int:
        """Returns the most ranks that the dataset gives enough steps to be judged."""
        samples = round(self._run.dataset.bytes / self.sample_bytes)
        return max(1, int(min(samples // (MIN_STEPS * self._run.settings.batch_size), self._most_with_data)))

    def _trial_of(self, gpus: int) -> PreparedRun:
        run, settings = self._run, self._run.settings
        assert settings.duration_s and settings.step_s
        steps = settings.duration_s / settings.step_s + settings.prefetch + 2
        wanted_bytes = SPARE * gpus * steps * settings.batch_size * self.sample_bytes
        files, read_since = self._history.take(gpus * settings.read_threads, wanted_bytes)
        if read_since is not None:
            run.journal.note(
                "the dataset is smaller than the trials need, so later trials read the oldest files again, "
                "after emptying the caches"
            )
            # Only what was really read in between can have pushed them out of a server's cache.
            run = replace(run.after_reading(), dataset=run.dataset.with_changes(bytes=read_since))
        deal = run.dealer.deal(files, gpus)
        return replace(run, allocation=run.allocation.with_ranks(gpus)).dealt_as(deal)

    def _measure(self, gpus: int) -> Measurement:
        measured = self._trial_of(gpus).measure()
        signals.raise_if_cancelled()
        self._history.done(measured.bytes_read)
        return measured

    def run(self, gpus: int, may_shrink: bool) -> Trial | None:
        """Runs a trial. With `may_shrink`, it returns None if the data is too little, and lowers `data_can_feed`."""
        settings, assumed_bytes = self._run.settings, self.sample_bytes
        try:
            measured = self._measure(gpus)
        except TooLittleData as error:
            self._most_with_data = error.most_ranks
            return None
        if measured.epochs[0].complete:  # only then is every byte read a part of a counted sample
            self.sample_bytes = measured.bytes_read / measured.samples
            if self.sample_bytes > SPARE * assumed_bytes and measured.bytes_read < self._run.dataset.bytes:
                measured = self._measure(gpus)
        elif not measured.too_short:
            self.sample_bytes = min(assumed_bytes, measured.bytes_read / measured.samples)
        [epoch] = measured.epochs
        steps = epoch.steady_steps + 1
        uneven = epoch.steps > steps  # a rank ran out of data, and the others went on
        if may_shrink and measured.too_short and (epoch.complete or uneven):
            self._most_with_data = gpus * steps // MIN_STEPS
            return None
        self.measured[gpus] = min(self.measured.get(gpus, measured), measured, key=lambda m: m.gpu_busy or 0)
        return Trial(
            gpus=gpus,
            seconds=epoch.seconds - (epoch.tail_s if uneven else 0),
            steps=steps,
            samples_per_s=measured.steady_samples_per_s or measured.samples_per_s,
            bytes_per_s=measured.bytes_per_s,
            gpu_busy=measured.gpu_busy,
            cache=measured.cache,
            cache_evidence=epoch.cache_evidence,
            fed=not measured.too_short and (measured.gpu_busy or 0) >= settings.busy_threshold,
        )

    def explain(self, gpus: int, experiment: bool) -> Verdict:
        journal, measured = self._run.journal, self.measured[gpus]
        if experiment:
            with journal.stage("follow-up experiments"):
                journal.update(experiments=self._trial_of(gpus).experiments(measured))
        return diagnose(journal.record.with_changes(measurement=measured, ranks=gpus))
