# There is one replica, since it keeps adapters in its memory.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shared-trainer
  labels: {groupmesh/side: shared}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: shared-trainer}
  template:
    metadata:
      labels: {app: shared-trainer, groupmesh/side: shared}
    spec:
      containers:
        - name: main
          image: groupmesh
          args:
            - serve
            - shared-trainer
            - --listen=0.0.0.0:7475
            - --http=0.0.0.0:8080
            - --coordinator=coordinator:7470
            - --storage=/storage
            - model=$(MODEL)
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
---
apiVersion: v1
kind: Service
metadata: {name: shared-trainer}
spec:
  clusterIP: None
  selector: {app: shared-trainer}
  ports: [{name: grpc, port: 7475}, {name: http, port: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: shared-trainer}
spec:
  podSelector: {matchLabels: {app: shared-trainer}}
  ingress: [{ports: [{port: 7475}]}]
