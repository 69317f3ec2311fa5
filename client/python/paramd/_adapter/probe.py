"""Calls to a server that may be gone for good, for which an ordinary call would wait minutes."""

from paramd.client import Client
from paramd.errors import Error
from paramd.results import JobStatus

TIMEOUT_SECONDS = 2
# Where to give up means to lose a table's rows.
LONG_TIMEOUT_SECONDS = 10


def with_short_timeout(client: Client, timeout: float = TIMEOUT_SECONDS) -> Client:
    """A new connection, whose calls fail after `timeout`, or after the client's if that is less."""
    return client._with_timeout(min(timeout, client._timeout or timeout))


def job_status(client: Client, job: str, timeout: float = TIMEOUT_SECONDS) -> JobStatus | None:
    """None if the job is gone, or does not answer in time."""
    try:
        return with_short_timeout(client, timeout).describe_job(job)
    except Error:
        return None
