# The three layers of node health. They need a PersistentVolumeClaim `sdcwatch-evidence` in this
# namespace, on the folder /sdcwatch-health of the fleet's volume. The image sdcwatch-cuda is yours: CUDA,
# cuBLAS and NCCL, with this project installed from a build with -DSDCWATCH_CUDA=ON.
apiVersion: v1
kind: Namespace
metadata:
  name: sdcwatch-health
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: watch, namespace: sdcwatch-health}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sdcwatch-watch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sdcwatch-watch}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true # To read the jobs' NCCL_IB_TIMEOUT.
      runtimeClassName: nvidia # From GPU Operator 25.10 on, no other runtime mounts NVML.
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {operator: Exists, effect: NoSchedule} # It stays on nodes that are out.
      containers:
        - name: watch
          image: sdcwatch:0.1.0
          args: [health, watch, --state=/state/health.json, --out=/evidence/nodes]
          env:
            - {name: SDCWATCH_NODE_ID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # NVIDIA's runtime then mounts NVML, and no GPU is taken from the jobs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          securityContext: {privileged: true, runAsUser: 0} # For /dev/kmsg.
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: evidence, mountPath: /evidence}
      volumes:
        - name: state
          hostPath: {path: /var/lib/sdcwatch-health, type: DirectoryOrCreate}
        - name: evidence
          persistentVolumeClaim: {claimName: sdcwatch-evidence}
---
# Copy the init container into your training pods. Only a failed check keeps the pod from starting.
apiVersion: v1
kind: PodTemplate
metadata: {name: training, namespace: sdcwatch-health}
template:
  spec:
    initContainers:
      - name: bootstrap
        image: sdcwatch-cuda:0.1.0
        command: [sh, -c, "sdcwatch health bootstrap --gpus 8 --out /evidence/nodes; [ $? != 1 ]"]
        env:
          - {name: SDCWATCH_NODE_ID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        resources:
          limits: {nvidia.com/gpu: 8}
        volumeMounts:
          - {name: evidence, mountPath: /evidence}
    containers:
      - {name: train, image: your-training-image}
    volumes:
      - name: evidence
        persistentVolumeClaim: {claimName: sdcwatch-evidence}
---
# A pod that asks for all GPUs lands only on an idle node. For pairs, run `health fabric --nodes` with
# a launcher such as `kubectl exec`, on pods that hold the nodes.
apiVersion: batch/v1
kind: CronJob
metadata: {name: fabric, namespace: sdcwatch-health}
spec:
  schedule: "17 */6 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      parallelism: 16
      completions: 16
      activeDeadlineSeconds: 900
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          containers:
            - name: fabric
              image: sdcwatch-cuda:0.1.0
              command: [sh, -c, "sdcwatch health fabric --out /evidence/nodes; true"]
              env:
                - {name: SDCWATCH_NODE_ID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: evidence, mountPath: /evidence}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm # NCCL needs more than a container's 64 MiB.
              emptyDir: {medium: Memory}
            - name: evidence
              persistentVolumeClaim: {claimName: sdcwatch-evidence}
