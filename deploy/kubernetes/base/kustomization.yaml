# Servers on GPUs, the learner and Redis. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml, learner.yaml, redis.yaml, volume.yaml]
labels:
  - pairs: {app.kubernetes.io/name: coldrank}
    includeSelectors: true
patches:
  - target: {kind: Deployment|StatefulSet}
    path: confined.yaml
