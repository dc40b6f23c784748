"""Sends requests that share a long prefix to the replica that has it cached, unless it is far busier."""

import hashlib
import random
from array import array
from typing import Any

from ray.serve.request_router import FIFOMixin, RequestRouter

from deployments.shared.messages import Generation

PREFIX_TOKENS = 128
# A prefix is worth this many more calls on its replica than on another, and half as many again.
_LEEWAY = 8


class PrefixRouter(FIFOMixin, RequestRouter):
    """Without the mixin Serve tells calls apart by their parent request, and loses some that share one."""

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        """Ranks of candidates. Serve takes the least busy of the first rank that has room."""
        if pending_request:
            pending_request.routing_context.should_backoff = True
        any_two = random.sample(candidate_replicas, min(2, len(candidate_replicas)))
        if len(candidate_replicas) < 2 or not (prefix := _prefix(pending_request)):
            return [any_two] if any_two else []
        # Rendezvous hashing: every caller picks the same one, and few prefixes move when replicas change.
        home = max(
            candidate_replicas,
            key=lambda replica: hashlib.blake2b(prefix + replica.replica_id.unique_id.encode()).digest(),
        )
        own, *others = (
            self.replica_queue_len_cache.get(replica.replica_id) or 0 for replica in (home, *any_two)
        )
        return [[home], any_two] if own <= 1.5 * min(others) + _LEEWAY else [any_two]


def _prefix(request: Any) -> bytes | None:
    work = request.args[0] if request and request.args else None
    if isinstance(work, Generation) and len(token_ids := work.prompts[0].token_ids) > PREFIX_TOKENS:
        return array("i", token_ids[:PREFIX_TOKENS]).tobytes()
    return None
