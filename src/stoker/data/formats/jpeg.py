"""Image files in class folders, as ImageNet is unpacked."""

from numpy.random import Generator

from stoker.data import images
from stoker.data.formats.base import FileFormat
from stoker.data.manifest import Recipe


class ImageFiles(FileFormat):
    title = "JPEG"
    extensions = ("jpg", "jpeg", "jpe", "png")
    labelled_by_folder = True
    encoding = "image"

    def verify(self, sample: bytes) -> None:
        try:
            images.decode(sample, 1)
        except ValueError as error:
            raise ValueError(f"cannot decode the image: {error}") from None

    def image(self, sample: bytes) -> bytes:
        return sample

    def file_name(self, recipe: Recipe, number: int) -> str:
        return f"class{number % recipe.classes:04}/{number:08}.JPEG"

    def make_sample(self, recipe: Recipe, size_bytes: int, rng: Generator) -> bytes:
        return images.noise_jpeg(size_bytes, rng)


FORMAT = ImageFiles()
