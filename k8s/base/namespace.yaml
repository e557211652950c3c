apiVersion: v1
kind: Namespace
metadata:
  name: groupmesh
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: storage}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 500Gi}}
