"""Seq2Seq's RecordIO-protobuf: framed records of token ids."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from deployments.protocols import protobuf
from deployments.protocols.call import Call
from deployments.protocols.sagemaker.payloads import seq2seq_defaults
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import FinishReason, Generated, GenerationRequest, Prompt

MEDIA_TYPE = "application/x-recordio-protobuf"
MAGIC = struct.pack("<I", 0xCED7230A)
MAX_RECORD_BYTES = 2**24
Record = protobuf.message_class("aialgs.data.Record")
_UNKNOWN_WORD = 1


@dataclass(frozen=True)
class Vocabularies:
    """The word lists of a Seq2Seq model, whose ids its clients still use."""

    source_words: dict[int, str]
    target_ids: dict[str, int]


def read_frames(stream: IO[bytes]) -> Iterator[bytes]:
    offset, number = 0, 1
    while head := stream.read(8):
        where = f"Record {number}, at byte {offset},"
        if head[:4] != MAGIC or len(head) < 8:
            raise InvalidRequest(f"{where} does not begin with RecordIO's magic number and a length")
        length = int.from_bytes(head[4:], "little")
        if length > MAX_RECORD_BYTES or len(payload := stream.read(length)) < length:
            raise InvalidRequest(
                f"{where} claims {length} bytes, more than follow it or than {MAX_RECORD_BYTES}"
            )
        offset, number = offset + 8 + length + len(stream.read(-length % 4)), number + 1
        yield payload


def frame(payload: bytes) -> bytes:
    return MAGIC + struct.pack("<I", len(payload)) + payload + bytes(-len(payload) % 4)


def error_record(text: str) -> bytes:
    """Takes a failed record's place in a bulk job's output."""
    return Record(metadata=text).SerializeToString()


class RecordCall(Call[bytes]):
    def __init__(self, payload: bytes, card: ModelCard, vocabularies: Vocabularies | None) -> None:
        self._vocabularies = vocabularies
        record = protobuf.parse(Record, payload, "It")
        self._uid = record.uid if record.HasField("uid") and isinstance(record.uid, str) else None
        values = [value for _, tensor in record.features["source"].ListFields() for value in tensor.values]
        if not values or not all(float(value).is_integer() for value in values):
            raise InvalidRequest("It has no token ids under features['source']")
        prompt: Prompt = list(map(int, values))
        if vocabularies:
            if unknown := set(values) - vocabularies.source_words.keys():
                raise InvalidRequest(f"Id {min(unknown)} is not in vocab.src.json")
            prompt = " ".join(vocabularies.source_words[value] for value in values)
        self.request = GenerationRequest(card, [prompt], {}, seq2seq_defaults(card))

    def reply(self, result: Generated) -> bytes:
        completion = result.completions[0]
        token_ids = completion.token_ids[: -1 if completion.finish_reason is FinishReason.EOS else None]
        if self._vocabularies:
            token_ids = [
                self._vocabularies.target_ids.get(word, _UNKNOWN_WORD) for word in completion.text.split()
            ]
        elif -1 in token_ids:
            raise InvalidRequest("The model's handler changed the text, so it has no token ids to send")
        return Record(
            features={"target": {"int32_tensor": {"values": token_ids}}}, uid=self._uid
        ).SerializeToString()
