"""`stoker data make` and `stoker data check`."""

from stoker.workflows.datasets.checking import check
from stoker.workflows.datasets.making import make

__all__ = ["check", "make"]
