{{- $health := .Values.health }}
{{- if or $health.watch.enabled $health.fabric.enabled }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote $health.namespace }}
  labels:
    pod-security.kubernetes.io/enforce: privileged
  annotations:
    helm.sh/resource-policy: keep # It holds your claim or secret.
{{- end }}
{{- if $health.watch.enabled }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: watch, namespace: {{ quote $health.namespace }}}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sdcwatch-watch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sdcwatch-watch}
    spec:
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true # To read the jobs' NCCL_IB_TIMEOUT.
      {{- with $health.watch.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $health.watch.nodeSelector }}
      tolerations:
        - {operator: Exists, effect: NoSchedule} # It stays on nodes that are out.
      containers:
        - name: watch
          image: {{ quote .Values.image }}
          args: [health, watch, --state=/state/health.json, --out, {{ include "sdcwatch.healthOut" . | quote }}]
          env:
            - {name: SDCWATCH_NODE_ID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SDCWATCH_SPOOL, value: /state/spool}
            # NVIDIA's runtime then mounts NVML, and no GPU is taken from the jobs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          envFrom:
            {{- include "sdcwatch.storeLogin" . | nindent 12 }}
          securityContext: {privileged: {{ $health.watch.privileged }}, runAsUser: 0}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
          volumeMounts:
            - {name: state, mountPath: /state}
            {{- include "sdcwatch.evidenceMount" . | nindent 12 }}
      volumes:
        - name: state
          hostPath: {path: /var/lib/sdcwatch-health, type: DirectoryOrCreate}
        {{- include "sdcwatch.evidenceVolume" . | nindent 8 }}
{{- end }}
{{- if $health.fabric.enabled }}
---
# A pod that asks for all GPUs lands only on an idle node.
apiVersion: batch/v1
kind: CronJob
metadata: {name: fabric, namespace: {{ quote $health.namespace }}}
spec:
  schedule: {{ quote $health.fabric.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      parallelism: {{ $health.fabric.nodes }}
      completions: {{ $health.fabric.nodes }}
      activeDeadlineSeconds: 900
      template:
        spec:
          restartPolicy: Never
          imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
          automountServiceAccountToken: false
          enableServiceLinks: false
          containers:
            - name: fabric
              image: {{ required "health.fabric needs an image with the probe" $health.fabric.image | quote }}
              command: [sh, -c, 'sdcwatch health fabric --out "$0"; true', {{ include "sdcwatch.healthOut" . | quote }}]
              env:
                - {name: SDCWATCH_NODE_ID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
              envFrom:
                {{- include "sdcwatch.storeLogin" . | nindent 16 }}
              resources:
                limits: {nvidia.com/gpu: {{ $health.fabric.gpusPerNode }}}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
                {{- include "sdcwatch.evidenceMount" . | nindent 16 }}
          volumes:
            - name: shm # NCCL needs more than a container's 64 MiB.
              emptyDir: {medium: Memory}
            {{- include "sdcwatch.evidenceVolume" . | nindent 12 }}
{{- end }}
