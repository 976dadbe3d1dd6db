"""A starved run with its experiments, and the measures by which their rates are compared."""

import math
from dataclasses import dataclass
from statistics import median

from stoker.measurement import Experiment, ExperimentName, Measurement
from stoker.record import Limit, Record, Settings
from stoker.units import format_number

CLEARLY = 1.5  # a ratio of two rates that a few seconds of noise cannot explain
SAME = 1.25  # rates within this ratio are the same
SATURATED = 0.85


@dataclass(frozen=True)
class Finding:
    limit: Limit
    evidence: str
    samples_per_s: float | None = None  # that this limit allows, where that is not the run's own rate
    cause: str | None = None  # the headline's words, where the limit's usual ones would mislead
    advice: str | None = None  # in place of the limit's usual advice


@dataclass(frozen=True)
class Case:
    record: Record
    settings: Settings
    run: Measurement

    @property
    def tried(self) -> dict[ExperimentName, Experiment]:
        return {experiment.name: experiment for experiment in self.record.experiments}

    @property
    def rate(self) -> float:
        return self.run.supplied_samples_per_s

    @property
    def needed(self) -> float:
        """Returns the samples per second that would feed the GPUs."""
        return self.rate * self.settings.busy_threshold / self.run.gpu_busy if self.run.gpu_busy else math.inf

    def is_enough(self, experiment: Experiment) -> bool:
        """Tells whether an experiment was so fast that the part it exercised cannot have limited the run."""
        return experiment.samples_per_s > min(CLEARLY * self.rate, max(self.needed, 1.1 * self.rate))

    def has_little_to_spare(self, experiment: Experiment) -> bool:
        """Tells whether the part that an experiment exercised is slow enough to have had a share in the wait."""
        return experiment.samples_per_s < CLEARLY**2 * self.rate

    def gain(self, experiment: Experiment) -> float:
        """Returns an experiment's rate over its controls'. A gain that did not repeat is none."""
        if not experiment.gains:
            return experiment.bytes_per_s / self.tried["reads_only"].bytes_per_s
        gains = sorted(experiment.gains)
        return min(gains, key=lambda gain: abs(math.log(gain or 1e-9))) if len(gains) == 2 else median(gains)


def per_s(rate: float, what: str = "samples") -> str:
    return f"{format_number(rate)} {what}/s"
