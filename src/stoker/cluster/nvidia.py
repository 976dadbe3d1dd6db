"""Counts the GPUs of the node that this runs on."""

import os
import re
import shutil

from stoker.cluster import commands
from stoker.errors import Cancelled, StokerError


def count_gpus() -> int:
    try:
        listed = commands.run(["nvidia-smi", "-L"]) if shutil.which("nvidia-smi") else ""
    except Cancelled:
        raise
    except StokerError:  # nvidia-smi fails with no driver or no device
        listed = ""
    found, visible = len(re.findall(r"^GPU \d", listed, re.MULTILINE)), os.environ.get("CUDA_VISIBLE_DEVICES")
    return found if visible is None else min(found, len(re.findall(r"[^,]+", visible)))
