# There is one replica, since it keeps results in its memory.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tinker
  labels: {groupmesh/side: shared}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: tinker}
  template:
    metadata:
      labels: {app: tinker, groupmesh/side: shared}
    spec:
      containers:
        - name: main
          image: groupmesh
          args:
            - serve
            - tinker
            - --listen=0.0.0.0:7476
            - --http=0.0.0.0:8080
            - --coordinator=coordinator:7470
            - --gateway=gateway:7471
            - --shared-trainer=shared-trainer:7475
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: tinker}
spec:
  clusterIP: None
  selector: {app: tinker}
  ports: [{name: grpc, port: 7476}, {name: http, port: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: tinker}
spec:
  podSelector: {matchLabels: {app: tinker}}
  ingress: [{ports: [{port: 8080}]}]
