# serve run configs/prod.yaml
# Starts on two CPU cores, and puts the models on GPUs where the cluster has them. Linux only.
http_options:
  host: 127.0.0.1
  port: 8000

# The controller and the replicas each read Serve's switches, so both get them.
controller_options:
  runtime_env:
    env_vars: &serve_switches
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      RAY_SERVE_LOG_TO_STDERR: "1"
      RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE: "1"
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
      kafka: {}
