apiVersion: apps/v1
kind: Deployment
metadata:
  name: reward
  labels: {groupmesh/side: team}
spec:
  selector:
    matchLabels: {app: reward}
  template:
    metadata:
      labels: {app: reward, groupmesh/side: team}
    spec:
      containers:
        - name: main
          image: groupmesh
          args:
            - serve
            - reward
            - --listen=0.0.0.0:7474
            - --http=0.0.0.0:8080
            - --team=$(TEAM)
            - --coordinator=coordinator:7470
            - --gateway=gateway:7471
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
---
apiVersion: v1
kind: Service
metadata: {name: reward}
spec:
  clusterIP: None
  selector: {app: reward}
  ports: [{name: grpc, port: 7474}, {name: http, port: 8080}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: reward}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: reward}
  minReplicas: 1
  maxReplicas: 16
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: reward}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: reward}
