# The base, with the executor turned on for one directory of the host.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: mountscope
        namespace: mountscope
      spec:
        template:
          spec:
            containers:
              - name: mountscope
                env:
                  - name: MOUNTSCOPE_ALLOW_UNDER
                    value: /var/lib/mountscope/volumes
