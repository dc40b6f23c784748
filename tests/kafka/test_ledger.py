from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from deployments.kafka.ledger import Ledger
from deployments.protocols.mlserver_kafka import Outgoing

ANSWER = Outgoing("out", b"k", b"v", [])


@given(st.lists(st.sampled_from([None, b"a", b"b"]), min_size=1, max_size=20), st.randoms())
def test_no_gap_is_committed_and_each_key_keeps_its_order(keys, rng):
    ledger = Ledger(committed=0)
    entries = [ledger.add(SimpleNamespace(offset=3 * i, key=key, value=b"12")) for i, key in enumerate(keys)]
    sent = []
    for entry in rng.sample(entries, len(entries)):
        ready = ledger.answer(entry, ANSWER)
        assert entry.record.key or ready == [entry]
        for stored in ready:
            ledger.retire(stored)
            sent.append(stored)
        unsent = [other.record.offset for other in entries if other not in sent]
        assert ledger.done_up_to == min(unsent, default=3 * len(keys) - 2)
    for key in (b"a", b"b"):
        assert [e for e in sent if e.record.key == key] == [e for e in entries if e.record.key == key]
    assert (len(sent), ledger.num_bytes) == (len(entries), 0)
