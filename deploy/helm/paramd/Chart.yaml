apiVersion: v2
name: paramd
description: A parameter server, as a StatefulSet of shards
type: application
version: 0.1.0
appVersion: "0.1.0"
# The first release that labels a StatefulSet's pods with their ordinals.
kubeVersion: ">=1.28.0-0"
