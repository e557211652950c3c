# Copy this folder for each team, replace `example`, and list it in the overlay that you use.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namePrefix: example-
resources: [../../team]
labels:
  - {pairs: {groupmesh/team: example}, includeSelectors: true}
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom
        value: [{secretRef: {name: example-worker}}]
      # Only its own folder, at the path that the shared services see it at.
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: storage, mountPath: /storage/teams/example, subPath: teams/example}
