"""Delivery of models from a provider to its consumers, as a TUF repository of age-encrypted packages.

There are four layers, and each imports only from those below it. None imports torch.

- `repository`: the provider's ledger, and publishing it to a bucket.
- `client`: the consumer's store and updater. `client.verification` verifies a package before it is installed.
- `inference`: running a package with ONNX Runtime.
- `formats`: the documents that both sides read and write.
"""
