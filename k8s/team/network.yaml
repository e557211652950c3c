# A team's pods reach each other. Its label is added to both selectors.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: own-pods}
spec:
  podSelector: {matchLabels: {groupmesh/side: team}}
  ingress: [{from: [{podSelector: {matchLabels: {groupmesh/side: team}}}]}]
