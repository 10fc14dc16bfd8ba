"""Faults of an object store. They are retried, and what then remains is never taken for a fault of the data."""

import random
import re
import time
from collections.abc import Callable

from robomind_assets.model.errors import RobomindError

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.1
CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and what they are allowed to do."
# Arrow reports every answer as an OSError with text. Only these say something of the object: it is absent or too short.
OF_THE_OBJECT = re.compile(r"RESOURCE_NOT_FOUND|NO_SUCH_KEY|InvalidRange|HTTP status 416")
OF_THE_CREDENTIALS = re.compile(r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|EXPIRED|Token|HTTP status 40[013]")
# All that Arrow says of an error whose message is longer than the range that was asked for. It does not retry it.
UNREAD_ERROR = "Failed to flush response stream"


class Outage(RobomindError):
    """The object store did not do what was asked. Nothing follows about the files in it."""


class Refused(Outage):
    """The credentials are at fault, so waiting will not help."""


class AccessDenied(Refused):
    """The credentials are valid, and do not cover this path."""


def pause(attempt: int) -> None:
    time.sleep(random.uniform(1, 2) * FIRST_PAUSE_SECONDS * 2**attempt)


def retried[R](request: Callable[[], R]) -> R:
    """The request's result, or an `Outage`. Arrow has already retried every fault but an `UNREAD_ERROR`."""
    attempt = 0
    while True:
        try:
            return request()
        except OSError as error:
            if (outage := _as_outage(error)) is None:
                raise
            attempt += 1
            if attempt >= ATTEMPTS or UNREAD_ERROR not in str(error):
                raise outage from error
            pause(attempt)


def raise_if_outage(error: BaseException) -> None:
    """For handlers that blame a file: it must be neither rejected nor marked as damaged if a store is the cause."""
    cause: BaseException | None = error
    while cause is not None:
        if outage := cause if isinstance(cause, Outage) else _as_outage(cause):
            raise outage from None
        cause = cause.__cause__


def _as_outage(error: BaseException) -> Outage | None:
    answer = re.search(r"AWS Error .*", str(error))
    if answer is None or OF_THE_OBJECT.search(answer[0]):
        return None
    cause = answer[0].rstrip(". ")
    if UNREAD_ERROR in cause:
        return Outage(
            "S3 keeps refusing a read. The data is not at fault: requests may be throttled, or the credentials may "
            f"have expired. Try again. {CREDENTIALS}"
        )
    if OF_THE_CREDENTIALS.search(cause):
        kind = AccessDenied if "ACCESS_DENIED" in cause else Refused
        return kind(f"S3 refused a request ({cause}). The credentials may have expired. {CREDENTIALS}")
    return Outage(f"S3 stopped answering ({cause}). The data is not at fault: try again. Committed steps are kept.")
