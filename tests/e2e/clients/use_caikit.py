import json
import sys

from caikit_nlp_client import GrpcClient, HttpClient

url, port, model, text = sys.argv[1:]
report = {}
for name, client in {
    "grpc": GrpcClient("127.0.0.1", int(port), insecure=True),
    "http": HttpClient(url),
}.items():
    report[name] = {
        "text": client.generate_text(model, text, max_new_tokens=12),
        "pieces": list(client.generate_text_stream(model, text, max_new_tokens=12)),
        "parameters": sorted(client.get_text_generation_parameters()),
        "errors": [],
    }
    for call in (client.generate_text, client.generate_text_stream):
        try:
            list(call("nope", text))
        except RuntimeError as error:
            report[name]["errors"].append(str(error))
print(json.dumps(report))
