"""What paramd raises. There is one class for each gRPC status code that a server uses."""

import logging


class Error(Exception):
    """The base of all errors. `retryable` says whether the same call could succeed later."""

    code = "UNKNOWN"
    retryable = False


class InvalidArgumentError(Error, ValueError):
    """The request is wrong, and changed nothing."""

    code = "INVALID_ARGUMENT"


class OutOfRangeError(InvalidArgumentError):
    """The step lies before what the job remembers."""

    code = "OUT_OF_RANGE"


class NotFoundError(Error, LookupError):
    """There is no such job or checkpoint, or it has been deleted or replaced."""

    code = "NOT_FOUND"


class AlreadyExistsError(Error):
    """The job exists and `if_exists` is "error", or an export would overwrite a file."""

    code = "ALREADY_EXISTS"


class FailedPreconditionError(Error):
    """The state of the job or of this process forbids the call."""

    code = "FAILED_PRECONDITION"


class PermissionDeniedError(Error):
    """An observer, or the holder of a read-only token, tried to change something."""

    code = "PERMISSION_DENIED"


class UnauthenticatedError(Error):
    """A shard refused the token or the certificate, or its own certificate is not trusted."""

    code = "UNAUTHENTICATED"


class ResourceExhaustedError(Error):
    """A shard is short of memory or disk, or a limit is reached. Nothing changed."""

    code = "RESOURCE_EXHAUSTED"
    retryable = True


class UnavailableError(Error, ConnectionError):
    """A shard stayed out of reach for the whole timeout. After a write, see `Job.resolve`."""

    code = "UNAVAILABLE"
    retryable = True


class DeadlineExceededError(Error, TimeoutError):
    """A call, or a wait for other workers, timed out. After a write, see `Job.resolve`."""

    code = "DEADLINE_EXCEEDED"
    retryable = True


class DataLossError(Error):
    """A shard restarted and nothing stored is whole, or the checkpoint asked for is damaged."""

    code = "DATA_LOSS"


class ConfigWarning(UserWarning):
    """A configuration is valid, but probably not what was meant."""


_BY_CODE: dict[int, type[Error]] = {
    3: InvalidArgumentError,
    4: DeadlineExceededError,
    5: NotFoundError,
    6: AlreadyExistsError,
    7: PermissionDeniedError,
    8: ResourceExhaustedError,
    9: FailedPreconditionError,
    10: UnavailableError,  # ABORTED, which the client has retried until its timeout.
    11: OutOfRangeError,
    14: UnavailableError,
    15: DataLossError,
    16: UnauthenticatedError,
}


def from_status(code: int, message: bytes) -> Error:
    return _BY_CODE.get(code, Error)(message.decode(errors="backslashreplace"))


def log_warning(line: bytes) -> None:
    """Takes the C++ client's lines."""
    logging.getLogger("paramd").warning("paramd: %s", line.decode(errors="backslashreplace"))
