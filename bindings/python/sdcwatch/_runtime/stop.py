"""The exception that ends a job which has been told to stop."""

import sys

_EXIT_STATUS = 75  # EX_TEMPFAIL: worth another try, on other hardware.


class Stopped(SystemExit):
    """Raised under `on_fault="stop"`, or at an operator's request. The exit status is 75."""


def announce_stop(when: str) -> Stopped:
    """Prints that the job stops, and returns the exception to raise."""
    print(f"sdcwatch: the job stops {when}; sdcwatch analyze says why\n", end="", file=sys.stderr)
    return Stopped(_EXIT_STATUS)
