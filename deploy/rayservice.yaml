# Headrace on KubeRay, with GPU workers. The tests check its Serve config; it has not run on Kubernetes.
#   kubectl create secret generic headrace --from-literal=HEADRACE_API_KEY=...
#   kubectl apply -f deploy/rayservice.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: headrace
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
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
            - name: smollm2
              model: HuggingFaceTB/SmolLM2-135M-Instruct
              device: cuda
              num_gpus: 1
              autoscaling: {min_replicas: 1, max_replicas: 4}
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 3600
          containers:
            - name: ray-head
              image: headrace:0.1.0 # built from the Dockerfile, and pushed where the cluster finds it
              envFrom:
                - secretRef: {name: headrace}
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
                - {name: serve, containerPort: 8000}
                - {name: grpc, containerPort: 9000}
              resources:
                limits: {cpu: "4", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 1
        maxReplicas: 5 # one more than the model's, for a rolling change
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 3600
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: headrace:0.1.0
                envFrom:
                  - secretRef: {name: headrace}
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
