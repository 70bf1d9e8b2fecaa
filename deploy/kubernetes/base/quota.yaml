# `cargo xtask manifests` makes this file from deploy/helm/mountscope/templates/quota.yaml.
# GKE admits pods of a system priority class outside kube-system only if a quota names that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: mountscope
  namespace: "mountscope"
  labels:
    app.kubernetes.io/name: mountscope
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: ["system-node-critical"]
