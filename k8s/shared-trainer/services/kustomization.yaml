apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [shared-trainer.yaml, tinker.yaml]
components: [../../pod]
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom
        value: [{configMapRef: {name: mesh}}, {secretRef: {name: admin}}]
  - target: {kind: Deployment, name: shared-trainer}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: storage, mountPath: /storage}
