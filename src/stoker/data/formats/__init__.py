"""The file formats. A new one is one module here that defines FORMAT, and its name in `stoker.workload.Format`."""

import importlib
from typing import get_args

from stoker.data.formats.base import FileFormat
from stoker.workload import Format

NAMES: tuple[Format, ...] = get_args(Format)


def format_named(name: Format) -> FileFormat:
    file_format: FileFormat = importlib.import_module(f"{__name__}.{name}").FORMAT
    return file_format
