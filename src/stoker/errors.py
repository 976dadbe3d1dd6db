"""Defines the errors that users see as a message. Any other exception is a bug in Stoker."""

SHORT_OF_TARGET = 3  # the exit status of a measurement that worked but missed its target


class StokerError(Exception):
    """The work was started and failed."""

    exit_status = 1


class SetupError(StokerError):
    """The input or the set-up is wrong."""

    exit_status = 2


class Cancelled(StokerError):
    """A signal ended the job."""


def in_words(error: Exception) -> str:
    """Returns an error's message, without the number and the quotes that Python gives the system's errors."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
