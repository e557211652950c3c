apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
  labels: {groupmesh/side: shared}
spec:
  replicas: 2
  selector:
    matchLabels: {app: coordinator}
  template:
    metadata:
      labels: {app: coordinator, groupmesh/side: shared}
    spec:
      containers:
        - name: main
          image: groupmesh
          args:
            - serve
            - coordinator
            - --listen=0.0.0.0:7470
            - --http=0.0.0.0:8080
            - --storage=/storage
            - --models=$(MODEL)
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: redis, key: password}}
            - {name: GROUPMESH_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379"}
---
apiVersion: v1
kind: Service
metadata: {name: coordinator}
spec:
  clusterIP: None
  selector: {app: coordinator}
  ports: [{name: grpc, port: 7470}, {name: http, port: 8080}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: coordinator}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: coordinator}
