"""The clients whose pins clash with ours."""

from devtools.environments import environment


def caikit():
    return environment("caikit", ["caikit-nlp-client==0.0.8"])


def openllm():
    pins = ["bentoml==1.0.22", "protobuf==4.25.9", "setuptools==80.10.2", "attrs==23.1.0"]
    return environment("openllm", ["openllm==0.1.6", *pins])


def mlserver():
    runtime = ["transformers==4.41.2", "pillow"]
    return environment(
        "mlserver-client", ["mlserver==1.7.1", *runtime], ["mlserver-huggingface==1.7.1", "--no-deps"]
    )


def sagemaker():
    return environment("sagemaker", ["sagemaker==2.200.0"])
