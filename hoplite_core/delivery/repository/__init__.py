"""The provider's side of delivery: the ledger, and the TUF repository that is derived from it.

- `operations`, `licensing` and `key_rotation` are the entry points, and take a workspace.
- `workflows` combines them with notifications, for the commands that publish outside a cycle.
- `ledger` is the source of truth, stored by `database`. `outbox` queues what `notifications` sends.
- `publisher` writes a ledger to a bucket, with metadata from `signing`.
- `published_state`, `summary` and `merge` let a copy of a workspace detect and adopt another copy's changes.
"""
