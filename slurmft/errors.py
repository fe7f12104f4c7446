"""Errors whose message is written for the user: the command line shows it with no traceback."""


class Error(Exception):
    """Base of every error that slurmft raises on purpose. A command exits with status 1."""


class InputError(Error, ValueError):
    """The user's config, arguments or files are wrong. A command exits with status 2."""


class StoreError(Error):
    """Storage failed or could not be reached. The same call may work later."""


class CorruptError(Error):
    """Stored bytes are missing or fail verification. Another copy or an older step is needed."""


class OwnershipError(InputError):
    """The checkpoint store is another job's, so nothing may be written to it."""


class MismatchError(InputError):
    """A sound checkpoint does not fit the state that it was asked to fill."""
