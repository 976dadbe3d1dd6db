"""The flags of `stoker data make`."""

from typing import Annotated

from pydantic import Field

from stoker.schema import Config, Count, Size, Whole


class MakeOptions(Config):
    workload: str = "resnet50"
    site: str | None = None
    files: Count | None = None
    samples_per_file: Count | None = None
    sample_size: Annotated[Size, Field(gt=0, le=1_000_000_000)] | None = None
    size: Size | None = None
    memory_times: Annotated[float, Field(gt=0)] | None = None
    pack: str | None = None
    replicate: str | None = None
    copies: Count = 5
    gzip: bool = False
    seed: Whole = 0
    ranks: Count | None = None
