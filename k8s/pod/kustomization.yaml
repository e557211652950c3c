# What every groupmesh pod has in common.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            terminationGracePeriodSeconds: 40
            securityContext:
              runAsNonRoot: true
              runAsUser: 10001
              fsGroup: 10001
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile: {type: RuntimeDefault}
            containers:
              - name: main
                securityContext:
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities: {drop: [ALL]}
                volumeMounts:
                  - {name: scratch, mountPath: /tmp, subPath: tmp}
                  - {name: scratch, mountPath: /models, subPath: models}
                  - {name: scratch, mountPath: /home/groupmesh, subPath: home}
                  - {name: memory, mountPath: /dev/shm}
            volumes:
              - {name: scratch, emptyDir: {}}
              - {name: memory, emptyDir: {medium: Memory}}
              - {name: storage, persistentVolumeClaim: {claimName: storage}}
  # Ranks have recovery.save_deadline to save.
  - target: {kind: Deployment, name: trainer}
    patch: |
      - {op: replace, path: /spec/template/spec/terminationGracePeriodSeconds, value: 1810}
  - target: {kind: Deployment, name: coordinator|gateway|engine|agent-loop|reward|shared-trainer|tinker}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: main
                ports: [{name: http, containerPort: 8080}]
                startupProbe:
                  httpGet: {path: /healthz, port: http}
                  failureThreshold: 120
                readinessProbe:
                  httpGet: {path: /healthz, port: http}
                  timeoutSeconds: 10
                livenessProbe:
                  httpGet: {path: /healthz, port: http}
                  timeoutSeconds: 10
                  failureThreshold: 6
