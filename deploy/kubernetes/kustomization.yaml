apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [replicas.yaml, services.yaml]
labels:
  - pairs: {app.kubernetes.io/name: rulewood}
    includeSelectors: true
images:
  - name: rulewood
    newName: registry.example.com/rulewood
    newTag: 0.1.0
