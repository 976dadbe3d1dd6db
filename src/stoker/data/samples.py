"""Made-up samples that are valid for training, and that neither compress nor deduplicate."""

import io
import math
import struct

import numpy as np
from PIL import Image

from stoker.data import example
from stoker.data.manifest import Recipe

NOISE_BYTES_A_PIXEL = 0.62  # at quality 75, and about what ImageNet's photographs take
JPEG_HEADER_BYTES = 640
MAX_COMMENT_BYTES = 65533


def _size(recipe: Recipe, rng: np.random.Generator) -> int:
    """Cut off evenly on both sides, so that the mean holds."""
    deviation = np.clip(
        rng.normal(0, recipe.sample_bytes_stdev), *np.array([-0.95, 0.95]) * recipe.sample_bytes
    )
    return max(1, round(recipe.sample_bytes + float(deviation)))


def jpeg(size_bytes: int, rng: np.random.Generator) -> bytes:
    """Noise of a photograph's proportions, brought up to the size with random comments."""
    pixels = max(size_bytes - JPEG_HEADER_BYTES, 0) / NOISE_BYTES_A_PIXEL
    height = max(16, int(math.sqrt(pixels * 0.75)) // 16 * 16)
    width = max(16, int(pixels / height) // 16 * 16)
    output = io.BytesIO()
    Image.frombytes("RGB", (width, height), rng.bytes(3 * width * height)).save(output, "JPEG", quality=75)
    encoded, comments = output.getvalue(), b""
    while (missing := min(size_bytes - len(encoded) - len(comments) - 4, MAX_COMMENT_BYTES)) >= 0:
        comments += b"\xff\xfe" + struct.pack(">H", missing + 2) + rng.bytes(missing)
    return encoded[:20] + comments + encoded[20:]  # after the JFIF header


def image_record(encoded: bytes, label: int) -> bytes:
    return example.encode({example.IMAGE: encoded, example.LABEL: label})


def sample(recipe: Recipe, rng: np.random.Generator) -> bytes:
    size = _size(recipe, rng)
    if recipe.format == "jpeg":
        return jpeg(size, rng)
    if recipe.format == "npz":
        output = io.BytesIO()
        np.savez(output, x=np.frombuffer(rng.bytes(size), np.uint8), y=rng.integers(recipe.classes, size=1))
        return output.getvalue()
    if recipe.content == "cube":
        return example.encode({"x": rng.bytes(-(-size // 8) * 8), "y": rng.uniform(-1, 1, 4).tolist()})
    return image_record(jpeg(size, rng), int(rng.integers(recipe.classes)))
