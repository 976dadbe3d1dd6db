"""Tells a dataset's training split from its others, by the names that the well-known datasets use."""

import re
from functools import lru_cache
from typing import NamedTuple

SIGNS = ("train", "val", "test", "dev")  # a name that has none of these, in lower case, names no split
_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|test(?:ing)?|dev)(?![a-z])"
)


class Split(NamedTuple):
    """The splits of one dataset have the same frame: train2017/ and val2017/, but not bullet_train/ and test_tube/."""

    frame: str
    word: str

    @property
    def is_training(self) -> bool:
        return self.word.startswith("train")


def _in_name(name: str, is_folder: bool) -> Split | None:
    if not (found := _WORD.search(name := name.lower())):
        return None
    after = f"{name[found.end() :]}/" if is_folder else ""
    return Split(re.sub(r"\d+", "", f"{name[: found.start()]}*{after}"), found[1])


@lru_cache(1024)
def _in_folders(path: str) -> Split | None:
    return next(filter(None, (_in_name(name, True) for name in path.split("/"))), None)


def split_of(path: str) -> Split | None:
    """Returns the split that the outermost of a file's folders names, or else the file's own name."""
    folders, _, name = path.rpartition("/")
    return _in_folders(folders) or _in_name(name, False)
