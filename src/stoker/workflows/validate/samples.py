"""Whether a dataset's samples are those of the workload. The rate that a GPU needs is in proportion to their size."""

from stoker.errors import SetupError
from stoker.record import Settings
from stoker.units import format_size
from stoker.workload import Workload

MEASURED_RATIO = 1.25  # by which the mean size may differ from the workload's
GLIMPSED_RATIO = 2.0  # where only a few samples have been seen


def require_fitting_samples(
    sample_bytes: float, ratio: float, workload: Workload, settings: Settings
) -> None:
    """Refuses samples of another size, unless the step time is the user's own: then so is the workload."""
    own_step = not any(step.source in (settings.step_source or "") for step in workload.step_times.values())
    if own_step or workload.sample_bytes / ratio <= sample_bytes <= workload.sample_bytes * ratio:
        return
    raise SetupError(
        f"the dataset's samples are about {format_size(sample_bytes)}, and those of workload {workload.name} are "
        f"{format_size(workload.sample_bytes)}, so this would be no test of it. Make data that fits "
        f"(`stoker data make DIR --workload {workload.name}`), or describe your own workload: give --step-time, or a "
        "--workload file with your sample_bytes"
    )
