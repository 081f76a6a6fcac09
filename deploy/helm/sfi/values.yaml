# docs/deployment.md explains how these fit together.

image:
  # Build it from deploy/Dockerfile, push it to your registry, and name it here.
  repository: sfi
  # If empty: the chart's appVersion and the device, such as 0.1.0-cuda.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""

model:
  # A Hugging Face id, such as Qwen/Qwen3-4B. With a volume, it is only what clients call the model.
  # With neither, the chart serves HuggingFaceTB/SmolLM2-360M-Instruct.
  id: ""
  # A branch, tag or commit. Name a commit, so that every pod serves the same weights.
  revision: ""
  # Any volume source that holds the checkpoint, such as {persistentVolumeClaim: {claimName: models}}.
  volume: {}
  # The checkpoint's folder in that volume.
  path: ""

# Secrets of yours. Without an API key, whatever can reach a pod can use it.
apiKey:
  existingSecret: ""
  key: api-key
  # Further entries of that Secret that are API keys too.
  extraKeys: []
hfToken: {existingSecret: "", key: token}
# Of type kubernetes.io/tls. Both ports then speak only TLS.
tls: {existingSecret: ""}

# Keys of the server's YAML file (docs/configuration.md), such as max_model_len, kv_cache_dtype and policies.
# Without `policy`, requests that name none get `exact`, which gives the model's own output.
config: {}
# Further flags of `sfi serve`.
extraArgs: []

replicaCount: 1
# cuda or cpu. With cuda, a pod asks for workers x tensorParallelSize GPUs, and tolerates the taint of the same name.
device: cuda
workers: 1
tensorParallelSize: 1
gpuResourceName: nvidia.com/gpu
# Each GPU worker's host memory for the KV of paused conversations; 0 is none. It is added to the memory in `resources`.
kvOffloadingGiB: 32
# Without the GPUs and that memory. On the CPU, also set limits: the threads and the KV pool are sized from them.
resources:
  requests: {cpu: "2", memory: 8Gi}

# Downloads, and the GPU code that the driver compiles at start-up.
cache:
  # Any writable volume source. If empty: an emptyDir, so each new pod downloads the model again.
  volume: {}
  # Of that emptyDir.
  sizeLimit: ""
# /dev/shm. What is used of it counts as the pod's memory.
sharedMemory:
  sizeLimit: 2Gi

# Where a pod listens. On an IPv6 cluster: "::".
host: 0.0.0.0
ports: {http: 8000, grpc: 50051}
# Without it, the pods and the Services have only the HTTP port.
grpc: {enabled: true}
service:
  type: ClusterIP
  annotations: {}

# SMG, a router that sends each conversation back to the pod that has its prefix. Its Service is NAME-router.
router:
  enabled: false
  # The chart's flags are for this version.
  image: {repository: lightseekorg/smg, tag: 1.13.0, pullPolicy: IfNotPresent}
  # Requests with the same value in one of these go to the same pod, whatever their text, unless it is overloaded.
  sessionHeaders: [x-session-id, x-claude-code-session-id]
  # Further flags of `smg launch`. They override the chart's.
  extraArgs: []
  service: {type: ClusterIP, annotations: {}}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []

# Publishes the HTTP API, by way of the router if there is one. Metrics, probes and gRPC stay inside the cluster.
ingress:
  enabled: false
  className: ""
  host: ""
  # A Secret of type kubernetes.io/tls for that host.
  tlsSecret: ""
  # They override the chart's own, which are for ingress-nginx.
  annotations: {}
  # Only if something else checks callers.
  allowWithoutApiKey: false

# Closes the pods to all but these peers, if the cluster's network enforces policies. Policies add up, so in a namespace
# that denies everything this one opens the ports.
networkPolicy:
  enabled: false
  # NetworkPolicy peers. An empty podSelector is every pod of this namespace, and an empty list is nobody.
  # Prometheus, an ingress controller, a gateway and its endpoint picker need the HTTP port. httpFrom also guards the router.
  httpFrom: [{podSelector: {}}]
  grpcFrom: [{podSelector: {}}]

# The start-up probe allows 30 minutes to download and load the model.
startupProbe: {periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 360}
readinessProbe: {periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 2}
livenessProbe: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}

shutdown:
  # A deleted pod takes requests for this long, while balancers learn that it is going.
  preStopSeconds: 15
  # Then its streams have this long to finish.
  timeoutSeconds: 300
# A surge needs GPUs for one more pod. Without them, use maxSurge 0 and maxUnavailable 1.
strategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# These meet the restricted Pod Security level.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Passed on as they are.
podAnnotations: {}
podLabels: {}
serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
affinity: {}
tolerations: []
topologySpreadConstraints: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
envFrom: []

# Further containers of the servers' pods. One without a securityContext gets the one above. They may mount extraVolumes,
# and the chart's own `cache` and `model`.
initContainers: []
sidecars: []

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  # Those by which your Prometheus picks its monitors, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 15s
  # With `tls`: how Prometheus checks the certificate, such as {serverName: ..., ca: ...}.
  tlsConfig: {}

# The label matchers by which alerts and KEDA find this release's series. If empty: those that the ServiceMonitor gives.
metricsSelector: ""

# The alerts of monitoring/alerts.yaml. Needs the Prometheus Operator.
prometheusRule:
  enabled: false
  labels: {}
  # By the alert's name, such as {SfiSlowFirstToken: 10}.
  thresholds: {}
  disabled: []

# monitoring/dashboard.json in a ConfigMap, for Grafana's sidecar.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

# Needs KEDA 2.10 or later. It takes the place of replicaCount.
keda:
  enabled: false
  # Such as http://prometheus-operated.monitoring:9090.
  prometheusAddress: ""
  minReplicas: 1
  maxReplicas: 4
  # Targets for the mean pod. Whichever wants more pods wins.
  waitingRequests: 4
  kvCacheUsage: 0.8
  # For a Prometheus that wants credentials: such as "bearer", and {name: a TriggerAuthentication}.
  authModes: ""
  authenticationRef: {}
  # A pod takes minutes to start, and its prefix cache goes with it.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]

# Needs the Gateway API Inference Extension v1, and an endpoint picker that you run.
inferencePool:
  enabled: false
  endpointPicker:
    # Its Service.
    name: ""
    port: 9002
    failureMode: FailOpen
