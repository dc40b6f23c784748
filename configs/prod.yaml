# serve run configs/prod.yaml
# Starts on two CPU cores, and puts the models on GPUs where the cluster has them. Linux only.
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
      # The longest request, in seconds. Proxy timeouts, drain times and deadlines all follow it.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: &longest_request_s "3600"
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: *longest_request_s
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      RAY_SERVE_HAPROXY_H2_FE_MAX_CONCURRENT_STREAMS: "1024"
      RAY_SERVE_LOG_TO_STDERR: "1"
      RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE: "1"
      RAY_SERVE_GRPC_MAX_MESSAGE_SIZE: "33554432"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "268435456"
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "2"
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
      longest_request_s: *longest_request_s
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
