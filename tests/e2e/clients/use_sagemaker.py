"""Seq2Seq's RecordIO, written and read by SageMaker's SDK."""

import io
import json
import sys
import urllib.request

from sagemaker.amazon.common import _write_recordio, read_records
from sagemaker.amazon.record_pb2 import Record

url, sentences = sys.argv[1], json.loads(sys.argv[2])
body = io.BytesIO()
for token_ids in sentences:
    record = Record()
    record.features["source"].int32_tensor.values.extend(token_ids)
    record.features["target"].int32_tensor.values.extend([])
    _write_recordio(body, record.SerializeToString())
request = urllib.request.Request(url, body.getvalue(), {"Content-Type": "application/x-recordio-protobuf"})
records = read_records(io.BytesIO(urllib.request.urlopen(request).read()))
print(json.dumps([list(record.features["target"].int32_tensor.values) for record in records]))
