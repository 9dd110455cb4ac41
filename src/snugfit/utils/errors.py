"""Errors that a user can act on. The command prints them without a traceback."""


class SnugfitError(Exception):
    """Base of every error that snugfit raises on purpose."""

    exit_status = 1


class InputError(SnugfitError, ValueError):
    """A file, tensor or option is wrong."""

    exit_status = 2


class ContextError(InputError):
    """A prompt is longer than the context."""


class NumericalError(SnugfitError):
    """A computation gave NaN or infinity."""


class DoesNotFitError(SnugfitError):
    """The job needs more memory or disk than there is."""


class RankError(SnugfitError):
    """One of the processes that run the model has died."""


def require_min(minimum: int, **options: int | None) -> None:
    """Refuses an option that is given and is not a whole number of at least `minimum`. The message names its flag."""
    for name, value in options.items():
        if value is not None and (not isinstance(value, int) or value < minimum):
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} must be a whole number, {minimum} or more, not {value!r}.")
