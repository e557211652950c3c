# The shared services. They need two secrets, which docs/deployment.md creates.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, redis.yaml, coordinator.yaml, gateway.yaml, engine.yaml, network.yaml]
components: [../pod]
configMapGenerator:
  - name: mesh
    literals: [MODEL=HuggingFaceTB/SmolLM2-135M-Instruct]
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom
        value: [{configMapRef: {name: mesh}}, {secretRef: {name: admin}}]
  - target: {kind: Deployment, name: coordinator|engine}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: storage, mountPath: /storage}
