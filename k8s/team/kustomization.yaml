# One team's workers. teams/example gives them a name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [agent-loop.yaml, reward.yaml, trainer.yaml, network.yaml]
components: [../pod]
patches:
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: main
                env:
                  - name: TEAM
                    valueFrom: {fieldRef: {fieldPath: "metadata.labels['groupmesh/team']"}}
