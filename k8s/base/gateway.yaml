apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  labels: {groupmesh/side: shared}
spec:
  replicas: 2
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway, groupmesh/side: shared}
    spec:
      containers:
        - name: main
          image: groupmesh
          args:
            - serve
            - gateway
            - --listen=0.0.0.0:7471
            - --http=0.0.0.0:8080
            - --base-url=http://gateway:8080/v1
            - --coordinator=coordinator:7470
            - --engines-dns=engine:7472
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  clusterIP: None
  selector: {app: gateway}
  ports: [{name: grpc, port: 7471}, {name: http, port: 8080}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: gateway}
