"""Serve's own policy counts calls, and would take a busy consumer for idle."""

import math
from typing import Any


def follow_lag(context: Any) -> tuple[int, dict[str, Any]]:
    """One replica for each `target_ongoing_requests` records of lag, and never more than partitions."""
    series = context.raw_metrics or {}
    lag, partitions = (
        sum(points[-1].value for points in series.get(name, {}).values() if points)
        for name in ("lag", "partitions")
    )
    if not partitions:  # starting, rebalancing or cut off: nothing is known
        return context.target_num_replicas, {}
    wanted = math.ceil(lag / context.config.get_target_ongoing_requests())
    return max(1, min(wanted, int(partitions))), {}
