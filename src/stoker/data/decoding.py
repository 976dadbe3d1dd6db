"""Decoding JPEGs with no TensorFlow."""

import io
from collections.abc import Callable

from stoker.data import example
from stoker.data.loaders.tensorflow import Sample
from stoker.errors import StokerError
from stoker.workload import Format


def decoder(file_format: Format, image_size: int) -> Callable[[Sample], Sample]:
    """The CPU's part of training: decode and resize."""
    from PIL import Image

    def decode(sample: Sample) -> Sample:
        name, content = sample
        try:
            encoded = example.bytes_feature(content, example.IMAGE) if file_format == "tfrecord" else content
            Image.open(io.BytesIO(encoded)).convert("RGB").resize(
                (image_size,) * 2, Image.Resampling.BILINEAR
            )
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise StokerError(f"cannot decode an image in {name}: {error}") from None
        return name, b""

    return decode
