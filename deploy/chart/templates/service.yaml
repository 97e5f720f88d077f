# Headless, so that each client sees every pod and chooses its own.
apiVersion: v1
kind: Service
metadata:
  {{- include "maskd.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "maskd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7464, targetPort: grpc}
