"""Errors that a user can act on. The command prints them without a traceback."""


class SnugfitError(Exception):
    """Base of every error that snugfit raises on purpose."""

    exit_status = 1


class InputError(SnugfitError, ValueError):
    """A file, tensor or option is wrong."""

    exit_status = 2


class NumericalError(SnugfitError):
    """A computation gave NaN or infinity."""


class DoesNotFitError(SnugfitError):
    """The job needs more memory or disk than there is."""
