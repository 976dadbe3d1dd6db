"""Keeps of a command line only what cannot be a secret."""

import os
import re
import shutil
from collections.abc import Sequence

HIDDEN = "..."


def _kept(word: str, after_flag: bool) -> str:
    if flag := re.fullmatch(r"(--[a-z][a-z_-]{0,39}|-[A-Za-z]|--)(=.*)?", word, re.DOTALL):
        return flag[1] + (f"={HIDDEN}" if flag[2] else "")
    is_script = word.endswith((".py", ".sh")) and os.path.isfile(word)
    return word if is_script or (not after_flag and shutil.which(word)) else HIDDEN


def redacted(command: Sequence[str]) -> list[str]:
    """Keeps the programs, the scripts and the flags' names. No list of names would find every secret value."""
    return [
        _kept(word, before.startswith("-") and "=" not in before)
        for before, word in zip(["", *command], command, strict=False)
    ]
