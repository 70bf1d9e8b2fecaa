apiVersion: v1
kind: Namespace
metadata:
  name: mountscope
  labels:
    pod-security.kubernetes.io/enforce: privileged
