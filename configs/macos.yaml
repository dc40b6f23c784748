# serve run configs/macos.yaml
# prod.yaml without HAProxy, which Serve has on Linux only. Its Python proxy listens for gRPC on every
# interface; the ingress refuses callers from other hosts.
http_options:
  host: 127.0.0.1
  port: 8000

grpc_options:
  port: 9000
  grpc_servicer_functions: [deployments.ingress.rpc.services.add_services]
  enable_reflection: false # the ingress has its own

# The controller and the replicas each read Serve's switches, so both get them.
controller_options:
  runtime_env:
    env_vars: &serve_switches
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_DIRECT_INGRESS: "0"
      RAY_SERVE_PROXY_USE_GRPC: "1"
      RAY_SERVE_LOG_TO_STDERR: "1"
      RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE: "1"
      RAY_SERVE_GRPC_MAX_MESSAGE_SIZE: "33554432"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "268435456"
      # Bookkeeping ten times a second would keep interrupting a CPU model's threads.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"

applications:
  - name: headrace
    import_path: graph.app:build
    runtime_env:
      env_vars: *serve_switches
    logging_config:
      enable_access_log: false
    args:
      models:
        - name: transformer
          model: distilbert/distilgpt2
        - name: flan-t5-small
          aliases: [flan-t5-small-caikit]
          model: google/flan-t5-small
        - name: smollm2
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          autoscaling:
            min_replicas: 0
        - name: minilm
          model: sentence-transformers/all-MiniLM-L6-v2
          autoscaling:
            min_replicas: 0
      kafka: {}
