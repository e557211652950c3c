apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: groupmesh
resources: [../base, ../teams/example]
images: [{name: groupmesh, newTag: cpu}]
