image:
  # The repository to which you pushed the image built from deploy/Containerfile.
  repository: fedmq
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The Secret with broker.key, roster.json and http.token, created as in the notes. Default: NAME-keys.
# The roster is copied to the volume at the first start; the broker then updates that copy.
keysSecret: ""

# Leaf brokers, such as [west, east]. Each has its own sites, Services and volume, and the
# Secret keysSecret-LEAF. All other values apply to every broker.
leaves: []

# Additional keys for broker.yaml, such as heartbeat or log_format.
settings: {}

# The broker derives its thread count and stage_budget from the limits.
resources:
  requests: {cpu: "1", memory: 2Gi}
  limits: {cpu: "2", memory: 2Gi}

storage:
  size: 20Gi
  # Default: the cluster's default StorageClass.
  className: ""

# The Service to which sites connect. The bulk channel uses port + 1.
service:
  type: ClusterIP
  port: 7700
  annotations: {}

# For sites that are restricted to HTTP. The Service NAME-tunnel exposes it on port 7703.
tunnel:
  enabled: false
  ingress:
    # If set, creates an Ingress for this host name. A leaf uses LEAF.HOST.
    host: ""
    className: ""
    # The Secret with the certificate for those names. Without it, sites connect over http://.
    tlsSecret: ""
    annotations:
      nginx.ingress.kubernetes.io/proxy-body-size: 2m

networkPolicy:
  enabled: true
  # NetworkPolicy peers allowed on the control and bulk ports. Default: all; sites need a key.
  sites: []
  # Peers allowed on the tunnel port, such as the Ingress controller's pods. Default: all.
  tunnel: []
  # Peers allowed on the dashboard and metrics port, which also needs the token. Default: any pod.
  monitoring: [{namespaceSelector: {}}]

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# On SIGTERM the broker saves each job's latest model.
terminationGracePeriodSeconds: 120

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
