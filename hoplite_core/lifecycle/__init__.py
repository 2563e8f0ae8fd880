"""Release policy and the state of a fleet: what is trained, what is released and what is kept.

Nothing here uses Ray, DVC, MLflow or Prefect. `gate.decide_release` decides whether a challenger is published.
"""
