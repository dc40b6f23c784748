import json
import sys

import openllm

address, prompt = sys.argv[1:]
client = openllm.client.GrpcClient(address)
report = {
    name: getattr(client, name)
    for name in ("model_name", "framework", "timeout", "model_id", "configuration")
}
report["health"] = client.health().status
report["query"] = client.query(prompt)
for name, options in {"greedy": {"max_new_tokens": 12, "temperature": 0.0}, "long": {}}.items():
    typed = openllm.GenerationInput.for_model("flan_t5", **options)(prompt=prompt)
    report[name] = client.postprocess(client.call("generate", typed)).responses
print(json.dumps(report))
