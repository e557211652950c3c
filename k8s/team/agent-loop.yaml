apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent-loop
  labels: {groupmesh/side: team}
spec:
  selector:
    matchLabels: {app: agent-loop}
  template:
    metadata:
      labels: {app: agent-loop, groupmesh/side: team}
    spec:
      containers:
        - name: main
          image: groupmesh
          args:
            - serve
            - agent-loop
            - --listen=0.0.0.0:7473
            - --http=0.0.0.0:8080
            - --team=$(TEAM)
            - --coordinator=coordinator:7470
            - --gateway=gateway:7471
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: agent-loop}
spec:
  clusterIP: None
  selector: {app: agent-loop}
  ports: [{name: grpc, port: 7473}, {name: http, port: 8080}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: agent-loop}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: agent-loop}
  minReplicas: 1
  maxReplicas: 16
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: agent-loop}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: agent-loop}
