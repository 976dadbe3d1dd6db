"""The files of a recipe. Each depends on the recipe and its number alone, so any rank can write any of them."""

import random
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from stoker.data import samples
from stoker.data.formats import tfrecord
from stoker.data.listing import Listing, class_of, classes
from stoker.data.manifest import Recipe
from stoker.data.meter import Meter
from stoker.data.source import URL_READ_BYTES, ListedFile, Place, connect
from stoker.schema import Frozen


class MakePlan(Frozen):
    ranks: int
    folder: Path
    recipe: Recipe
    origin: Place | None = None
    listing_file: Path | None = None  # of the origin


class Maker:
    def __init__(self, plan: MakePlan) -> None:
        self._recipe = plan.recipe
        self._originals: Sequence[ListedFile] = []
        if plan.origin and plan.listing_file:
            self._meter = Meter(connect(plan.origin), URL_READ_BYTES)
            originals = Listing.load(plan.listing_file).files
            self._labels = {name: label for label, name in enumerate(classes(originals))}
            random.Random(plan.recipe.seed).shuffle(originals)  # or a shard would hold one class
            self._originals = originals

    def name(self, number: int) -> str:
        recipe = self._recipe
        if recipe.action == "replicate":
            copy, original = divmod(number, len(self._originals))
            folder, slash, base = self._originals[original].name.rpartition("/")
            return f"{folder}{slash}copy{copy + 1}-{base}"
        if recipe.format == "jpeg":
            return f"class{number % recipe.classes:04}/{number:08}.JPEG"
        suffix = "npz" if recipe.format == "npz" else "tfrecord.gz" if recipe.gzip else "tfrecord"
        return f"train-{number:05}-of-{recipe.files:05}.{suffix}"

    def content(self, number: int) -> Iterator[memoryview]:
        recipe = self._recipe
        if recipe.action == "replicate":
            return self._read(self._originals[number % len(self._originals)])
        if recipe.action == "pack":
            payloads = (
                samples.image_record(
                    b"".join(map(bytes, self._read(entry))), self._labels[class_of(entry.name)]
                )
                for entry in self._originals[number :: recipe.files]
            )
        else:
            rng = np.random.default_rng([recipe.seed, number])
            payloads = (samples.sample(recipe, rng) for _ in range(recipe.samples_per_file))
        pieces = map(tfrecord.frame, payloads) if recipe.format == "tfrecord" else payloads
        return map(memoryview, _gzipped(pieces) if recipe.gzip else pieces)

    def _read(self, entry: ListedFile) -> Iterator[memoryview]:
        with closing(self._meter.open(entry.name)) as file:
            yield from self._meter.chunks(file, 0, entry.size)


def _gzipped(pieces: Iterator[bytes]) -> Iterator[bytes]:
    stream = zlib.compressobj(1, wbits=31)
    yield from map(stream.compress, pieces)
    yield stream.flush()
