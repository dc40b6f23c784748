import base64
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.shared.errors import InferenceFailed, InvalidRequest
from deployments.shared.serialization import DTYPES, Tensor, decode_tensor, dumps, encode_tensor, loads

shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)


def round_trip(tensor, **options):
    return decode_tensor(loads(dumps(encode_tensor(tensor, **options))))


@pytest.mark.parametrize("as_base64", [False, True])
@pytest.mark.parametrize("datatype", DTYPES)
@given(shape=shapes, seed=st.integers(0, 2**32))
def test_numbers_come_back_bit_for_bit(datatype, as_base64, shape, seed):
    dtype, count = DTYPES[datatype], int(np.prod(shape))
    bits = np.random.default_rng(seed).integers(
        0, 2 if datatype == "BOOL" else 256, count * dtype.itemsize, "u1"
    )
    data = bits.view(dtype)
    if not as_base64:
        with np.errstate(invalid="ignore"):
            data[~np.isfinite(data)] = 0
    back = round_trip(Tensor("t", datatype, shape, data), as_base64=as_base64)
    assert (back.datatype, back.shape, back.data.dtype) == (datatype, shape, dtype)
    assert back.data.tobytes() == data.tobytes()


@given(st.lists(st.text()))
def test_text_stays_text(elements):
    tensor = Tensor("t", "BYTES", (len(elements),), elements)
    assert json.loads(dumps(encode_tensor(tensor)))["data"] == elements
    assert round_trip(tensor) == tensor
    assert round_trip(tensor, as_base64=True).data == [element.encode() for element in elements]


@given(st.lists(st.binary(), min_size=1))
def test_bytes_become_base64_and_are_marked(elements):
    tensor = Tensor("t", "BYTES", (len(elements), 1), elements)
    wire = json.loads(dumps(encode_tensor(tensor)))
    assert wire["parameters"] == {"content_type": "base64"}
    assert list(map(base64.b64decode, wire["data"])) == elements
    assert round_trip(tensor).data == elements


def test_values_outside_tensors():
    value = {
        "bytes": b"plain",
        "scalars": [np.float32(0.1), np.float16(1.5), np.int64(-3), np.bool_(True), DTYPES["BF16"].type(2)],
        "strided": np.arange(6).reshape(2, 3).T,
    }
    assert (
        dumps(value) == b'{"bytes":"cGxhaW4=","scalars":[0.1,1.5,-3,true,2.0],"strided":[[0,3],[1,4],[2,5]]}'
    )


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), np.float32("nan"), np.array([1, -np.inf], "f2")])
def test_a_number_that_is_not_finite_is_an_error(bad):
    with pytest.raises(InferenceFailed, match="NaN or infinity"):
        dumps({"fine": None, "deep": [{"score": bad}]})


def test_nested_data_an_open_dimension_and_wrapped_base64():
    nested = decode_tensor({"name": "t", "datatype": "INT8", "shape": [-1, 2], "data": [[1, 2], [3, 4]]})
    assert (nested.shape, nested.data.tolist()) == ((2, 2), [1, 2, 3, 4])
    wrapped = {
        "name": "t",
        "datatype": "BYTES",
        "shape": [1],
        "data": [base64.encodebytes(b"x" * 99).decode()],
    }
    assert decode_tensor(wrapped, "base64").data == [b"x" * 99]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [3]}, r"shape \[3\], which does not match its 2"),
        ({"shape": [-1, -1]}, "needs a 'shape'"),
        ({"shape": None}, "needs a 'shape'"),
        ({"datatype": "INT4"}, "datatype 'INT4'"),
        ({"data": [1, 300]}, "outside the range of INT8"),
        ({"data": [1, 2.5]}, "element 1 of its data is of type float"),
        ({"data": [1, [2]]}, "element 1 of its data is of type list"),
        ({"datatype": "FP16", "data": [1, 1e9]}, "outside the range of FP16"),
        ({"datatype": "BYTES"}, "element 0 of its data is of type int"),
        ({"data": ["?"], "parameters": {"content_type": "base64"}}, "not valid base64"),
        ({"datatype": "INT32", "data": ["AAA="], "parameters": {"content_type": "base64"}}, "has 2 bytes"),
    ],
)
def test_a_bad_tensor_is_refused_with_its_cause(changes, message):
    with pytest.raises(InvalidRequest, match=message):
        decode_tensor({"name": "t", "datatype": "INT8", "shape": [2], "data": [1, 2]} | changes)


@pytest.mark.parametrize("text", [b"", b"{", b"\xff", b'{"a": NaN}', b"[" * 100_000, b'"\\ud800"'])
def test_bad_json(text):
    with pytest.raises(InvalidRequest, match="not valid JSON"):
        loads(text)


def test_a_file_saved_on_windows():
    assert loads(b'\xef\xbb\xbf{\r\n"a": 1\r\n}\r\n') == {"a": 1}
