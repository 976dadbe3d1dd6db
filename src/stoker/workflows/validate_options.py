"""The flags of `stoker validate`."""

from typing import Annotated

from pydantic import Field

from stoker.job.options import Options
from stoker.schema import Count, Seconds, Whole


class ValidateOptions(Options):
    gpus: Count | None = None
    max_gpus: Count | None = None
    repeats: Annotated[Count, Field(ge=2, le=100)] = 3
    allow_unknown_cache: bool = False
    duration: Annotated[Seconds, Field(gt=0)] = 60
    shuffle_buffer: Whole = 0  # it changes no read, and what it holds would count as read in no time

    def of_a_trial(self) -> Options:
        """Returns the options of the run that each trial repeats at its own size."""
        return Options(**self.model_dump(include=set(Options.model_fields)) | {"ranks": 1})
