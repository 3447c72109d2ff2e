apiVersion: v2
name: sdcwatch
description: Takes nodes with faulty GPUs out of Kubernetes, and watches their health
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
