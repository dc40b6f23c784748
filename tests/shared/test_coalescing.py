import asyncio

from deployments.shared.coalescing import Coalescer
from deployments.shared.errors import InvalidRequest


def test_waiting_items_share_a_call_and_fail_or_leave_alone():
    calls, cancelled = [], []

    async def send(items):
        calls.append(items)
        try:
            await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            cancelled.append(items)
            raise
        return [InvalidRequest("bad") if item == 2 else -item for item in items]

    async def main():
        coalescer = Coalescer(send, capacity=3, max_calls=1)
        tasks = [asyncio.create_task(coalescer(item, 1)) for item in range(9)]
        await asyncio.sleep(0.001)
        for index in (3, 4, 5, 6, 7):
            tasks[index].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = asyncio.run(main())
    assert (calls, cancelled) == ([[0], [1, 2, 3], [4, 5, 6], [8]], [[4, 5, 6]])
    assert (results[1], type(results[2]), results[8]) == (-1, InvalidRequest, -8)
