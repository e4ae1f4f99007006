"""How the benchmarks time a call whose work may go on after it returns."""

import statistics
import time
from collections.abc import Callable
from typing import Any

BATCHES = 5


def median_seconds(
    call: Callable[[], Any], wait: Callable[[], None], batch_seconds: float, fewest: int
) -> float:
    """Wall time for a call: the median over batches of calls, each waited for as a whole."""

    def batch(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    calls = max(fewest, round(batch_seconds / batch(fewest)))
    return statistics.median(batch(calls) for _ in range(BATCHES))
