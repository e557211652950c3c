apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
  labels: {groupmesh/side: shared}
spec:
  replicas: 1
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine, groupmesh/side: shared}
    spec:
      containers:
        - name: main
          image: groupmesh
          args:
            - serve
            - engine
            - --listen=0.0.0.0:7472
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
metadata: {name: engine}
spec:
  clusterIP: None
  selector: {app: engine}
  ports: [{name: grpc, port: 7472}, {name: http, port: 8080}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: engine}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: engine}
