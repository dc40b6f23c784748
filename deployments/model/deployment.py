"""The Model deployment: one engine, behind Serve's calls."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from deployments.shared.cards import ModelCard, Resources
from deployments.shared.errors import HeadraceError
from deployments.shared.messages import Completion, Generation, join
from deployments.shared.settings import EngineSettings


class Model:
    async def __init__(self, card: ModelCard, settings: EngineSettings, resources: Resources) -> None:  # type: ignore[misc]
        # Imported here, so that only a replica pays for torch.
        from deployments.model.engine.loading import load_engine
        from deployments.model.engine.thread import EngineThread

        self._engine = EngineThread(partial(load_engine, card, settings, resources))
        await self._engine.loaded

    async def generate(self, generation: Generation) -> list[Completion] | HeadraceError:
        try:
            return join(
                [part async for parts in self._engine.run(generation, stream=False) for part in parts]
            )
        except HeadraceError as error:
            return error

    async def stream(self, generation: Generation) -> AsyncIterator[list[Completion] | HeadraceError]:
        try:
            async with aclosing(self._engine.run(generation, stream=True)) as chunks:
                async for parts in chunks:
                    yield parts
        except HeadraceError as error:
            yield error

    async def check_health(self) -> None:
        self._engine.check()
