# Keeps the storage in S3, so that no volume is ReadWriteMany. Set the URL below. The secret
# `admin` also needs the operator's AWS_* variables, and each team's those of team-policy.json.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: storage}
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            volumes: [{name: storage, persistentVolumeClaim: null, emptyDir: {}}]
  - target: {kind: Deployment, name: coordinator|engine|shared-trainer}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--storage=s3://BUCKET/PREFIX"}
