#!/bin/sh
# SageMaker starts a container with the one argument `serve`, and expects port 8080 and /opt/ml/model.
# Any other arguments go to `headrace` as they are.
set -eu
if [ "$*" = serve ]; then
    set -- serve "${HEADRACE_MODEL:-/opt/ml/model}" --host "${HEADRACE_HOST:-0.0.0.0}" \
        --port "${SAGEMAKER_BIND_TO_PORT:-8080}" --grpc-port "${HEADRACE_GRPC_PORT:-9000}"
    if [ "${HEADRACE_ALLOW_PUBLIC_WITHOUT_KEY:-}" = 1 ]; then
        set -- "$@" --allow-public-without-key
    fi
fi
exec headrace "$@"
