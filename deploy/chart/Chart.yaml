apiVersion: v2
name: maskd
description: An inference engine with maskd as its sidecar, or a pool of daemons that engines share
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
