# The CPU mesh with its storage in S3, and no ReadWriteMany volume. Set the URL below. The secret
# `admin` also needs the operator's AWS_* variables, and each team's those of team-policy.json.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu]
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: storage, namespace: groupmesh}
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            volumes: [{name: storage, persistentVolumeClaim: null, emptyDir: {}}]
  - target: {kind: Deployment, name: coordinator|engine}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--storage=s3://BUCKET/PREFIX"}
