"""What Stoker needs to know of a file format: how to recognise, index, read, verify and write its files."""

from collections.abc import Iterable, Iterator
from typing import Literal

from numpy.random import Generator

from stoker.data.manifest import Recipe
from stoker.data.meter import Meter
from stoker.data.source import Extent, File
from stoker.errors import SetupError


class CannotSplit(SetupError):
    """A file's samples can be reached only by reading it from its start."""


class FileFormat:
    """The defaults describe a file that is one sample. The experiments use them to read bytes unparsed."""

    title = "raw"  # as messages name it
    extensions: tuple[str, ...] = ()  # in lower case, with no dot
    holds_many_samples = False  # then it must define `samples` and `sample_offsets`
    labelled_by_folder = False
    can_be_gzipped = False
    # What a sample's bytes are, which tells a trainer how to decode them.
    encoding: Literal["tf.train.Example", "image", "other"] = "other"

    def is_named_like(self, name: str) -> bool:
        """Says whether a file with no known extension is of this format, by its name."""
        return False

    def starts_like(self, head: memoryview) -> bool:
        """Says whether a file with no known extension is of this format, by its first bytes."""
        return False

    def sample_offsets(self, meter: Meter, file: File, extent: Extent) -> Iterator[int]:
        """Yields the offset of each sample in the extent, and reads as little as it can."""
        yield extent.start

    def samples(self, meter: Meter, file: File, extent: Extent, keep: bool) -> Iterable[bytes]:
        """Reads the extent, and gives each sample's content or, without `keep`, b"". Damage raises Corrupt."""
        return (meter.read(file, extent.start, extent.end, keep),)

    def count(self, files: int, bytes_before: int, bytes_after: int) -> int:
        """Returns the samples in files of one sample each that a meter has read without `samples`."""
        return files

    def verify(self, sample: bytes) -> None:
        """Raises ValueError for damage that reading does not show. `stoker data check` calls it."""

    def image(self, sample: bytes) -> bytes:
        """Returns the encoded image in a sample, or raises ValueError."""
        raise ValueError(f"{self.title} files hold no images")

    def file_name(self, recipe: Recipe, number: int) -> str:
        return f"train-{number:05}-of-{recipe.files:05}.{self.extensions[0]}"

    def make_sample(self, recipe: Recipe, size_bytes: int, rng: Generator) -> bytes:
        """Returns a valid sample of about this size, which neither compresses nor deduplicates."""
        raise NotImplementedError

    def pack(self, image: bytes, label: int) -> bytes:
        """Returns a sample that holds this image and its label, for `stoker data make --pack`."""
        raise NotImplementedError

    def file_content(self, samples: Iterable[bytes]) -> Iterable[bytes]:
        """Gives the pieces of a file that holds these samples."""
        return samples
