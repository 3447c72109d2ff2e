# A job on 4 nodes that heals itself. docs/restarts.md explains it. Put in your image, script and store.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: FailJob # sdcwatch has given up, and another pod would not help.
        onExitCodes: {containerName: train, operator: In, values: [69]}
  template:
    spec:
      restartPolicy: Never
      subdomain: train
      terminationGracePeriodSeconds: 120
      initContainers:
        - name: bootstrap # Only a failed check keeps the pod from starting.
          image: your-training-image
          command: [sh, -c, "sdcwatch health bootstrap --gpus 8; [ $? != 1 ]"]
          resources:
            limits: {nvidia.com/gpu: 8}
      containers:
        - name: train
          image: your-training-image
          command: [sdcwatch, run, --restarts=3, --out=s3://your-bucket/evidence/your-namespace/train, --]
          args: [torchrun, --nnodes=4, --nproc-per-node=8, "--node-rank=$(INDEX)", --master-addr=train-0.train,
                 train.py, "--resume={checkpoint}"]
          env:
            - {name: SDCWATCH_JOB_ID, valueFrom: {fieldRef: {fieldPath: "metadata.labels['job-name']"}}}
            - {name: SDCWATCH_NODE_ID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - name: INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
          resources:
            limits: {nvidia.com/gpu: 8}
