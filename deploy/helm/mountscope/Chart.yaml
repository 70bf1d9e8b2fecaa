apiVersion: v2
name: mountscope
description: Says what is mounted on each node, who mounts it, and why a volume is stuck.
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [mount, storage, ebpf, nfs]
