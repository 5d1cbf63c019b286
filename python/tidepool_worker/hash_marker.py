"""Finds a final answer that is marked as in GSM8K: `#### 18`."""

import re

MARKED_LAST_LINE = re.compile(r"####(.*)\s*\Z")


def marked_result(answer: str) -> str | None:
    """What follows the marker on the last line of a worked answer, or None if that line has no marker."""
    found = MARKED_LAST_LINE.search(answer)
    return found[1] if found else None
