# The provider, and a Ray cluster whose GPU workers start on demand. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hoplite
resources: [namespace.yaml, provider.yaml, ray.yaml]
images:
  - name: hoplite
    newName: registry.example.com/hoplite  # where you pushed the image of infra/Dockerfile
    newTag: 0.3.0
configMapGenerator:
  - name: settings
    files: [hoplite.toml]
# Create these two files yourself. Ray's nodes get only the first.
secretGenerator:
  - name: ray
    envs: [ray.env]  # RAY_AUTH_TOKEN
  - name: provider
    envs: [provider.env]  # HOPLITE_PASSWORD, and the AWS_*, MLFLOW_TRACKING_* and HOPLITE_ALERT_URLS variables
generatorOptions:
  disableNameSuffixHash: true  # kustomize does not update references inside the RayCluster
