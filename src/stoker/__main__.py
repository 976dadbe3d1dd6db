"""Starts the `stoker` command."""

import os
import sys


def _put_pythonpath_last() -> None:
    named = {os.path.abspath(folder) for folder in os.environ["PYTHONPATH"].split(os.pathsep)}
    sys.path.sort(key=lambda folder: folder in named)


def main() -> None:
    # A watched job's PYTHONPATH may hold libraries that were built for another Python, or that shadow Stoker's own.
    if sys.argv[1:2] == ["watch"] and os.environ.get("PYTHONPATH"):
        _put_pythonpath_last()
    from stoker import cli

    cli.main()


if __name__ == "__main__":
    main()
