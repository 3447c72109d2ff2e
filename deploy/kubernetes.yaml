# Needs, in the namespace sdcwatch:
# - a Secret `sdcwatch` with SDCWATCH_LEDGER (a postgresql:// URL) and, for alerts, SDCWATCH_WEBHOOK;
# - a PersistentVolumeClaim `sdcwatch-evidence` on the volume that the jobs write their evidence to.
#   Every other namespace gets a claim on only its own folder of that volume, /NAMESPACE.
# The image comes from deploy/Containerfile.
apiVersion: v1
kind: Namespace
metadata:
  name: sdcwatch
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: sdcwatch, namespace: sdcwatch}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sdcwatch}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sdcwatch}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sdcwatch}
subjects:
  - {kind: ServiceAccount, name: sdcwatch, namespace: sdcwatch}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: sdcwatch, namespace: sdcwatch}
data:
  fleet.toml: |
    evidence = ["/evidence/*"]

    [dispatch]
    scheduler = "kubernetes"
    act = false  # A dry run, until you have read what it would do.
    kubectl = ["kubectl", "--cache-dir=/tmp/kubectl"]

    [trust]
    namespaces = "/evidence"  # What is in /evidence/NAMESPACE speaks for that namespace's nodes.
    folders = ["/evidence/sdcwatch-health"]

    [service]
    listen = "0.0.0.0:9464"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sdcwatch, namespace: sdcwatch}
spec:
  replicas: 2 # One leads, and the other stands by.
  selector:
    matchLabels: {app.kubernetes.io/name: sdcwatch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sdcwatch}
    spec:
      serviceAccountName: sdcwatch
      enableServiceLinks: false # They would set variables that start with SDCWATCH_.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532 # It must be able to read the evidence.
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: sdcwatch}
      containers:
        - name: sdcwatch
          image: sdcwatch:0.1.0
          args: [fleet, serve]
          env:
            - {name: SDCWATCH_FLEET_CONFIG, value: /etc/sdcwatch/fleet.toml}
          envFrom:
            - secretRef: {name: sdcwatch}
          ports:
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            tcpSocket: {port: metrics}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/sdcwatch, readOnly: true}
            - {name: evidence, mountPath: /evidence}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: sdcwatch}
        - name: evidence
          persistentVolumeClaim: {claimName: sdcwatch-evidence}
        - name: scratch
          emptyDir: {}
---
# Headless, so that Prometheus finds both instances.
apiVersion: v1
kind: Service
metadata:
  name: sdcwatch
  namespace: sdcwatch
  labels: {app.kubernetes.io/name: sdcwatch}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: sdcwatch}
  ports:
    - {name: metrics, port: 9464}
