"""Who holds which block of the KV cache, and which blocks hold a prefix that may come again."""

import hashlib
from array import array
from collections.abc import Iterable

BLOCK_SIZE = 16
# Prefixes that nobody holds keep at most this share of the blocks, since a block once written costs memory.
IDLE_SHARE = 0.25


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def block_key(previous: bytes, token_ids: list[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would mix up two callers' text."""
    return hashlib.blake2b(previous + array("i", token_ids).tobytes(), digest_size=16).digest()


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A stack, so that pages which were never needed are never touched and cost no memory.
        self._free = list(reversed(range(num_blocks)))
        self._holders = [0] * num_blocks
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: dict[int, None] = {}  # with a key and no holder, longest idle first

    @property
    def num_free(self) -> int:
        return len(self._free) + len(self._idle)

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._forget_oldest()
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self._holders[block] += 1
            self._idle.pop(block, None)
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        # Last first, so that a prefix is forgotten from its end.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)
        while len(self._idle) > IDLE_SHARE * self.num_blocks:
            self._forget_oldest()

    def publish(self, key: bytes, block: int) -> None:
        """The block is full and computed, and will not be written again."""
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def _forget_oldest(self) -> None:
        block = next(iter(self._idle))
        del self._idle[block], self._by_key[self._keys.pop(block)]
        self._free.append(block)
