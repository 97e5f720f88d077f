apiVersion: v2
name: maskd
description: A pool of maskd daemons that several inference engines share
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
