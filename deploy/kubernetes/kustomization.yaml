apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - init.yaml
  - workers.yaml
images:
  - name: stream-bandit
    newName: registry.example.com/stream-bandit
    newTag: 0.1.0
# The generated name changes with the contents, so a new setting restarts the workers.
# Passwords belong in the secret named stream-bandit: see docs/deploying.md.
configMapGenerator:
  - name: stream-bandit
    literals:
      - STREAM_BANDIT_BROKERS=kafka:9092
      - STREAM_BANDIT_PREFIX=ads.
      - STREAM_BANDIT_REPLIES=true
