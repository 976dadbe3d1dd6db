"""The flags of `stoker run`, which are also the keys of a sweep plan."""

from typing import Annotated, Literal

from pydantic import Field

from stoker.schema import Config, Count, Rate, Seconds, Size, Whole
from stoker.site import Device
from stoker.workload import LoaderName


class Options(Config):
    """None leaves the choice to the workload or the site."""

    site: str | None = None
    storage: str | None = None
    workload: str = "resnet50"
    data: str | None = None
    mode: Literal["train", "emulate"] = "emulate"
    device: Device | None = None
    ranks: Annotated[Count, Field(le=65536)] | None = None
    epochs: Count = 1
    duration: Annotated[Seconds, Field(gt=0)] | None = None
    batch_size: Count | None = None
    gpu: str | None = None
    step_time: Annotated[Seconds, Field(le=60)] | None = None
    step_time_from: str | None = None
    allreduce: bool = False
    decode: bool = False
    image_size: Count | None = None
    loader: LoaderName | None = None
    shuffle: Literal["files", "records"] = "files"
    shuffle_buffer: Whole | None = None
    read_size: Annotated[Size, Field(ge=512, le=1 << 30)] | None = None
    read_threads: Annotated[Count, Field(le=1024)] | None = None
    prefetch: Count | None = None
    direct: bool = False
    cache: Literal["cold", "warm"] = "cold"
    seed: Whole = 0
    read_timeout: Annotated[Seconds, Field(gt=0)] = 300
    experiments: bool = True
    ingest: Rate | None = None
    checkpoint_size: Annotated[Size, Field(gt=0)] | None = None
    checkpoint_every: Count = 100
    memory_cap: Annotated[Size, Field(ge=64 << 20)] | None = None
    read_cap: Rate | None = None

    def flags(self) -> list[str]:
        """The words that give these options on a command line."""
        words = []
        for name, value in self.model_dump(exclude_defaults=True).items():
            flag = name.replace("_", "-")
            words.append(
                f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag}={value}"
            )
        return words
