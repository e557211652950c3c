apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: groupmesh
resources: [../base, ../teams/example]
# List any of ../shared-trainer, ../s3 and ../tls, in that order.
components: []
images: [{name: groupmesh, newTag: cpu}]
