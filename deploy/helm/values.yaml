# The image of deploy/Containerfile. You build and push it.
image: sdcwatch:0.1.0
imagePullSecrets: []

# Where the jobs write their evidence, in a folder or prefix for each namespace. Give one of the two.
evidence:
  claim: sdcwatch-evidence  # A PersistentVolumeClaim on the whole volume.
  url: ""                   # s3://BUCKET/PREFIX. It goes before the claim.
  secret: ""                # A Secret with the AWS_* variables for that URL, if the pods need any.

fleet:
  enabled: true
  act: false        # A dry run, until you have read what it would do.
  replicas: 2       # One leads, and the others stand by.
  secret: sdcwatch  # A Secret with SDCWATCH_LEDGER (a postgresql:// URL) and, for alerts, SDCWATCH_WEBHOOK.
  runAsUser: 65532  # It must be able to read the evidence.
  serviceAccountAnnotations: {}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # More of fleet.toml. Write it with dotted keys, such as: remedies.ecc = true
  settings: ""

# The node health checks. They are privileged, so they get a namespace of their own, which the chart
# makes. With a claim, that namespace needs one of the same name, on the volume's /sdcwatch-health.
health:
  namespace: sdcwatch-health
  watch:
    enabled: false
    privileged: true          # For /dev/kmsg, which has the Xids.
    runtimeClassName: nvidia  # From GPU Operator 25.10 on, no other runtime mounts NVML.
    nodeSelector: {nvidia.com/gpu.present: "true"}
  # Each idle node's own sweep of its fabric.
  fabric:
    enabled: false
    image: ""  # One with the wheel and its probe: pip install 'sdcwatch[probe]'
    schedule: "17 */6 * * *"
    nodes: 16
    gpusPerNode: 8
