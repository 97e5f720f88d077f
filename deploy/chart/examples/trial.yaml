# One daemon with no TLS, for a cluster of your own.
insecure: true
replicas: 1
disruptionBudget: {enabled: false}
networkPolicy: {enabled: false}
