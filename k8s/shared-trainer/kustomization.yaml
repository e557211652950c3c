# The shared trainer and Tinker's API, which teams' trainer hosts then use.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [services]
patches:
  - target: {kind: Deployment, labelSelector: "app=trainer"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--shared-trainer=shared-trainer:7475"}
