apiVersion: v1
kind: Namespace
metadata:
  name: hoplite
---
# Ray's token is sent unencrypted, and distributed training exchanges gradients without authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-each-other
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: {} }]
    # Prefect and the metrics, which require HOPLITE_PASSWORD.
    - ports: [{ port: 4200 }, { port: 9464 }]
