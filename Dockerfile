# Not built or run by the tests, which have no Docker: they run its entry point against an installed wheel.
FROM python:3.12-slim

COPY . /src
RUN pip install --no-cache-dir /src && rm -rf /src && useradd --create-home headrace
# Triton compiles a small launcher at first use on a GPU, and KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 wget && rm -rf /var/lib/apt/lists/*
COPY deploy/entrypoint.sh /usr/local/bin/entrypoint.sh
USER headrace
WORKDIR /home/headrace
# Without this file each start of Ray probes the metadata addresses of three clouds.
RUN echo '{}' > ray_bootstrap_config.yaml

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080 9000
ENTRYPOINT ["entrypoint.sh"]
CMD ["serve"]
