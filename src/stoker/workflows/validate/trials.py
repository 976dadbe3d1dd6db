"""Timed trials on a storage that stays up."""

from dataclasses import replace

from stoker.cluster import signals
from stoker.data.listing import Listing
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
    def __init__(self, prepared_run: PreparedRun) -> None:
        self._prepared_run = prepared_run
        self._history = ReadHistory(Listing.load(prepared_run.listing_file), prepared_run.settings.seed)
        one_to_a_file = (
            prepared_run.dataset.format != "tfrecord" or prepared_run.workload.samples_per_file == 1
        )
        self.sample_bytes: float = (
            prepared_run.dataset.bytes / prepared_run.dataset.files
            if one_to_a_file
            else prepared_run.workload.sample_bytes
        )
        self.measured: dict[int, Measurement] = {}  # each size's worst
        self._most_with_data = prepared_run.dataset.files

    def clients_can_run(self) -> int:
        settings = self._prepared_run.settings
        rank_bytes = RANK_BYTES + settings.read_threads * settings.read_bytes + 2 * settings.allreduce_bytes
        nodes = self._prepared_run.journal.record.nodes
        each = (
            min(n.cpus * RANKS_A_CORE, RANKS_A_NODE, n.memory_bytes * 3 // 4 // rank_bytes) for n in nodes
        )
        return max(1, min(each)) * len(nodes)

    def data_can_feed(self) -> int:
        """Each rank needs a file of its own, and enough steps to be judged."""
        dataset = self._prepared_run.dataset
        rank_bytes = MIN_STEPS * self._prepared_run.settings.batch_size * self.sample_bytes
        files_a_rank = -(-rank_bytes * dataset.files // dataset.bytes)
        return max(1, min(int(dataset.files // files_a_rank), self._most_with_data))

    def _prepared_run_for(self, gpus: int) -> PreparedRun:
        prepared_run, settings = self._prepared_run, self._prepared_run.settings
        assert settings.duration_s and settings.step_s
        steps = settings.duration_s / settings.step_s + settings.prefetch + 2
        wanted_bytes = SPARE * gpus * steps * settings.batch_size * self.sample_bytes
        files, read_since = self._history.take(gpus * settings.read_threads, wanted_bytes)
        files.save(listing_file := prepared_run.journal.work / "trial-files.json")
        if read_since is not None:
            prepared_run.journal.note(
                "the dataset is smaller than the trials need, so later trials read the oldest files again, "
                "after emptying the caches"
            )
            # Only what was really read in between can have pushed them out of a server's cache.
            prepared_run = replace(
                prepared_run,
                dataset=prepared_run.dataset.with_changes(bytes=read_since),
                caches=prepared_run.caches.with_changes(preloaded=prepared_run.caches.on_nodes),
            )
        return replace(
            prepared_run, allocation=prepared_run.allocation.with_ranks(gpus), listing_file=listing_file
        )

    def _measure(self, gpus: int) -> Measurement:
        measured = self._prepared_run_for(gpus).measure()
        signals.raise_if_cancelled()
        self._history.done(measured.bytes_read)
        return measured

    def run(self, gpus: int, may_shrink: bool) -> Trial | None:
        """With `may_shrink`, None if the data is too little for so many. `data_can_feed` is then lower."""
        settings, assumed_bytes = self._prepared_run.settings, self.sample_bytes
        measured = self._measure(gpus)
        if measured.epochs[0].complete:  # only then is every byte read a part of a counted sample
            self.sample_bytes = measured.bytes_read / measured.samples
            if (
                self.sample_bytes > SPARE * assumed_bytes
                and measured.bytes_read < self._prepared_run.dataset.bytes
            ):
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
        journal, measured = self._prepared_run.journal, self.measured[gpus]
        if experiment:
            with journal.stage("follow-up experiments"):
                journal.update(experiments=self._prepared_run_for(gpus).experiments(measured))
        return diagnose(journal.record.with_changes(measurement=measured, ranks=gpus))
