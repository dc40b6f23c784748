"""Serve's own policy counts calls, and one call may hold a thousand sequences."""

import math
from typing import Any


def follow_load(context: Any) -> tuple[int, dict[str, Any]]:
    """One replica for each `target_ongoing_requests` sequences that run or wait, of any priority."""
    sequences = sum((context.aggregated_metrics or {}).get("sequences", {}).values())
    # Calls count as well: they are all there is to see of a model that sleeps.
    load = max(sequences + context.total_queued_requests, context.total_num_requests)
    return math.ceil(load / context.config.get_target_ongoing_requests()), {}
