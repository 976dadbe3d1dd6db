"""NumPy's archives, with one sample in each."""

import io
import zipfile

import numpy as np

from stoker.data.formats.base import FileFormat
from stoker.data.manifest import Recipe
from stoker.data.source import Extent

DIRECTORY_BYTES = 128


class Npz(FileFormat):
    title = "npz"
    extensions = ("npz",)

    def library_ranges(self, extent: Extent, block_bytes: int) -> list[tuple[int, int]]:
        """NumPy reads the first block, then the archive's directory at the end, and then the arrays."""
        _, start, end = extent
        head = min(start + block_bytes, end)
        tail = max(head, end - DIRECTORY_BYTES)
        return [(start, head), (tail, end), (head, tail)]

    def verify(self, sample: bytes) -> None:
        try:
            if damaged := zipfile.ZipFile(io.BytesIO(sample)).testzip():
                raise ValueError(f"the checksum of {damaged} is wrong")
        except zipfile.BadZipFile as error:
            raise ValueError(error) from None

    def make_sample(self, recipe: Recipe, size_bytes: int, rng: np.random.Generator) -> bytes:
        output = io.BytesIO()
        np.savez(
            output, x=np.frombuffer(rng.bytes(size_bytes), np.uint8), y=rng.integers(recipe.classes, size=1)
        )
        return output.getvalue()


FORMAT = Npz()
