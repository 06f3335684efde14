"""The conditions under which graphs are traced and rewritten."""

import contextlib
import gc
import threading
from collections.abc import Iterator

# Tracing keeps state in process-wide variables, and while one thread computes with fake tensors,
# they tell every other thread that their device is "meta".
TRACING_LOCK = threading.RLock()


@contextlib.contextmanager
def graph_work() -> Iterator[None]:
    """Lets one thread at a time work on graphs, with the cycle collector paused.

    Graphs are many small objects that all stay alive. Each full collection that they trigger walks
    the whole heap and frees nothing, which made large graphs take more than linear time.
    """
    with TRACING_LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
