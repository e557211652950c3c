# TLS for every gRPC and HTTP port. It needs the secret `tls`, which docs/deployment.md creates.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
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
                  - {name: GROUPMESH_TLS_CERT, value: /tls/tls.crt}
                  - {name: GROUPMESH_TLS_KEY, value: /tls/tls.key}
                  - {name: GROUPMESH_TLS_CA, value: /tls/ca.crt}
                  # Pods are reached by their addresses, so all have one name.
                  - {name: GROUPMESH_TLS_NAME, value: groupmesh}
                volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
            volumes: [{name: tls, secret: {secretName: tls}}]
  - target: {kind: Deployment, name: coordinator|gateway|engine|.*agent-loop|.*reward|shared-trainer|tinker}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/startupProbe/httpGet/scheme, value: HTTPS}
      - {op: add, path: /spec/template/spec/containers/0/readinessProbe/httpGet/scheme, value: HTTPS}
      - {op: add, path: /spec/template/spec/containers/0/livenessProbe/httpGet/scheme, value: HTTPS}
  - target: {kind: Deployment, name: gateway}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--base-url=https://gateway:8080/v1"}
