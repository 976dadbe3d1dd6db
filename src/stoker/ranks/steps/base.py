"""What the timed loop needs of a step."""

import math
from collections.abc import Generator, Iterator
from typing import Any

from stoker.data.loaders.base import Loader, Sample
from stoker.data.source import Place

LEARNING_RATE = 0.002

Inputs = Generator[tuple[int, Any], None, None]  # each batch with its number of samples


class Step:
    """The defaults describe a step that takes no time and looks at no sample."""

    decodes = False  # whether it needs the samples' content, and decodes that itself
    busy_until = 0.0  # by perf_counter, where `run` returns before the step is over
    device: str | None = None
    versions: dict[str, str] = {}

    def own_loader(self, data: Place) -> Loader | None:
        """Returns the loader, if the step's framework brings one."""
        return None

    def feed(self, batches: Iterator[list[Sample]]) -> Inputs:
        """Turns raw batches into the step's input."""
        return ((len(batch), None) for batch in batches)

    def run(self, batch: Any, samples: int, all_samples: int) -> tuple[float, float]:
        """Returns the seconds computed and the seconds waited for other ranks. A rank may have no samples."""
        return 0, 0

    @property
    def copy_wait_s(self) -> float:
        """The time that the steps have spent waiting for copies to the device."""
        return 0

    def take_loss_sum(self) -> float:
        """Returns the sum of the samples' losses since the last call."""
        return math.nan

    def weights_digest(self) -> str | None:
        return None

    def close(self) -> None:
        pass
