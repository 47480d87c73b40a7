"""Count work, which unlike time is the same on every machine."""

import sys


def operations(work):
    """Count the lines of Python that `work` runs in this thread, those of libraries included."""
    count = 0

    def tally(frame, event, argument):
        nonlocal count
        count += 1
        return tally

    before = sys.gettrace()
    sys.settrace(tally)
    try:
        work()
    finally:
        sys.settrace(before)
    return count
