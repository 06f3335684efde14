"""Progress lines on stderr."""

import sys
import time


class Progress:
    """Stays quiet for the first ``delay`` seconds, so that short work prints nothing."""

    def __init__(self, enabled: bool, delay: float = 0.0) -> None:
        self._enabled, self._delay, self._start = enabled, delay, time.monotonic()

    def step(self, message: str) -> None:
        elapsed = time.monotonic() - self._start
        if self._enabled and elapsed >= self._delay:
            print(f"[{elapsed:5.1f}s] {message}", file=sys.stderr, flush=True)
