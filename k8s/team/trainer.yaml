# Each pod is a node. Scale it at any time: a run takes up to its trainer.max_nodes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trainer
  labels: {groupmesh/side: team}
spec:
  replicas: 1
  selector:
    matchLabels: {app: trainer}
  template:
    metadata:
      labels: {app: trainer, groupmesh/side: team}
    spec:
      containers:
        - name: main
          image: groupmesh
          args:
            - serve
            - trainer
            - --http=0.0.0.0:8080
            - --team=$(TEAM)
            - --coordinator=coordinator:7470
            - --gateway=gateway:7471
            - --agent-loop=$(TEAM)-agent-loop:7473
            - --reward=$(TEAM)-reward:7474
            - --local-address=$(POD_IP)
          ports: [{name: http, containerPort: 8080}]
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: GROUPMESH_HEARTBEAT, value: /tmp/beat}
          livenessProbe:
            exec: {command: [sh, -c, 'test -n "$(find /tmp/beat -mmin -1)"']}
            initialDelaySeconds: 30
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: trainer}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: trainer}
