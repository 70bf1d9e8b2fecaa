apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mountscope
resources:
  - namespace.yaml
  - daemonset.yaml
  - quota.yaml
images:
  # Set newName to where you pushed the image that `cargo xtask dist` builds.
  - name: mountscope
    newName: localhost/mountscope
    newTag: 0.1.0
