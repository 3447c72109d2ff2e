{{- if .Values.fleet.enabled }}
{{- $name := .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  annotations: {{ toJson .Values.fleet.serviceAccountAnnotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}}
data:
  fleet.toml: {{ include "sdcwatch.settings" . | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  replicas: {{ .Values.fleet.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
      annotations:
        sdcwatch/settings: {{ include "sdcwatch.settings" . | sha256sum | quote }} # They are read only at the start.
    spec:
      serviceAccountName: {{ $name }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      enableServiceLinks: false # They would set variables that start with SDCWATCH_.
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int64 .Values.fleet.runAsUser }}
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: {{ $name }}}
      containers:
        - name: sdcwatch
          image: {{ quote .Values.image }}
          args: [fleet, serve]
          env:
            - {name: SDCWATCH_FLEET_CONFIG, value: /etc/sdcwatch/fleet.toml}
          envFrom:
            - secretRef: {name: {{ quote .Values.fleet.secret }}}
            {{- include "sdcwatch.storeLogin" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            tcpSocket: {port: metrics}
          resources: {{ toJson .Values.fleet.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/sdcwatch, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            {{- include "sdcwatch.evidenceMount" . | nindent 12 }}
      volumes:
        - name: settings
          configMap: {name: {{ $name }}}
        - name: scratch
          emptyDir: {}
        {{- include "sdcwatch.evidenceVolume" . | nindent 8 }}
---
# Headless, so that Prometheus finds every instance.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {app.kubernetes.io/name: {{ $name }}}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: metrics, port: 9464}
{{- end }}
