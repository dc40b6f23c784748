import asyncio
from types import SimpleNamespace

from deployments.shared.background import Persistent
from deployments.shared.errors import InferenceFailed, ReplicaDied, Unavailable
from tests.cards import card


def outcomes(run, names, retry_for_s=60):
    async def main():
        persistent = Persistent(run, retry_for_s)
        requests = [SimpleNamespace(card=card(name.split("/")[0]), name=name) for name in names]
        return await asyncio.gather(*map(persistent.run, requests), return_exceptions=True)

    return asyncio.run(main())


def test_only_the_request_that_kills_a_replica_alone_is_set_aside():
    inside, deaths = set(), []

    async def run(request):
        inside.add(request.name)
        before = len(deaths)
        await asyncio.sleep(0.01)
        if "m/poison" in inside and len(deaths) == before:
            deaths.append(set(inside))
        inside.remove(request.name)
        if len(deaths) > before:
            raise ReplicaDied("gone")
        return request.name

    first, poison, last = outcomes(run, ["m/1", "m/poison", "m/2"])
    assert (first, last) == ("m/1", "m/2")
    assert isinstance(poison, InferenceFailed)
    assert deaths == [{"m/1", "m/poison", "m/2"}, *[{"m/poison"}] * 3]


def test_a_passing_failure_is_retried_and_a_lasting_one_is_given_up():
    calls = []

    async def run(request):
        calls.append(request.name)
        if request.name == "broken/1" or calls.count(request.name) < 2:
            raise Unavailable("loading")
        return "answer"

    slow, broken = outcomes(run, ["slow/1", "broken/1"], retry_for_s=0.5)
    assert slow == "answer"
    assert isinstance(broken, Unavailable)
