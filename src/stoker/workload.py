"""A workload: what is read, in what batches, and how long a GPU takes over each."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from stoker.errors import SetupError
from stoker.schema import Config, Count, Seconds, Size, Whole, choices, read_yaml, validate

SHIPPED = Path(__file__).with_name("workloads")

# Each name is a module of stoker.data.formats, or of stoker.data.loaders.
Format = Literal["tfrecord", "jpeg", "npz"]
LoaderName = Literal["tensorflow"]


class StepTime(Config):
    """For one batch of the workload's own size."""

    seconds: Seconds
    source: str


class Workload(Config):
    name: str
    description: str = ""
    model: Literal["trivial", "resnet50", "resnet152", "cosmoflow"] | None = None
    dataset: str | None = None  # the key in a site's `datasets`
    format: Format = "tfrecord"
    content: Literal["image", "cube"] = "image"
    sample_bytes: Annotated[Size, Field(gt=0)]
    sample_bytes_stdev: Size = 0
    samples_per_file: Count = 1
    image_size: Count = 224  # the edge of what the model sees
    classes: Count = 1000
    batch_size: Count
    loader: LoaderName = "tensorflow"
    read_threads: Annotated[Count, Field(le=1024)] = 4
    shuffle_buffer: Whole = 0
    prefetch: Count = 2
    gradient_bytes: Size = 0
    busy_threshold: Annotated[float, Field(gt=0, le=1)] = 0.9
    step_times: dict[str, StepTime] = {}

    def step_time(self, gpu: str) -> StepTime:
        if gpu.lower() not in self.step_times:
            raise SetupError(
                f"no step time is published for {self.name} on '{gpu}' "
                f"(published: {', '.join(self.step_times) or 'none'}). "
                "Give --step-time SECONDS, or --step-time-from a record of --mode train"
            )
        return self.step_times[gpu.lower()]


def load_workload(name: str) -> Workload:
    """A shipped workload by its name, or any by its file."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise SetupError(f"no workload '{name}' (give a name or a YAML file); {choices(name, shipped)}")
    return validate(Workload, {"name": path.stem, **read_yaml(path)}, str(path))
