"""Identifies the MPI library that the ranks will load."""

import sys

from stoker.cluster import commands
from stoker.errors import Cancelled, SetupError, StokerError

_ASK = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"


def library_version() -> str:
    """Returns the library's name and version. It asks a child process, so that this one never loads MPI."""
    try:
        printed = commands.run([sys.executable, "-P", "-c", _ASK])
    except Cancelled:
        raise
    except StokerError as error:
        raise SetupError(
            f"mpi4py cannot load MPI: install Open MPI.\n{str(error).splitlines()[-1]}"
        ) from None
    return " ".join(printed.split(",")[0].splitlines()[0].split())
