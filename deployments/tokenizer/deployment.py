"""The Tokenizer deployment. It holds every model's tokenizer, and no weights."""

import asyncio
import sys

from deployments.shared.catalog import Catalog
from deployments.shared.errors import HeadraceError, public
from deployments.shared.messages import Encoding
from deployments.tokenizer.encoder import Encoder

# Below this, handing the work to a thread costs more than the work.
_INLINE_CHARACTERS = 4096


class Tokenizer:
    def __init__(self, catalog: Catalog) -> None:
        # transformers imports torch if it can, which would cost this process seconds and 300 MB.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        from transformers import AutoTokenizer

        self._encoders = {
            card.name: Encoder(AutoTokenizer.from_pretrained(**card.checkpoint.arguments()), card)
            for card in catalog
        }

    async def encode(self, encoding: Encoding) -> list[list[int]] | HeadraceError:
        encode = self._encoders[encoding.model].encode
        first = encoding.prompts[0]
        try:
            if len(encoding.prompts) == 1 and isinstance(first, str) and len(first) <= _INLINE_CHARACTERS:
                return encode(encoding)
            return await asyncio.to_thread(encode, encoding)
        except Exception as error:
            return public(error)
