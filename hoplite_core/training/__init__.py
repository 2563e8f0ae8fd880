"""Adversarial training within a budget of wall time or steps.

`trainer.train_classifier` is the entry point. It chooses a model (`model_selection`) and hyperparameters
(`heuristics`), and runs `loop.run_training_loop`. Each batch is attacked in `step.TrainStep._attack_batch`, by the
function from `attacks` that the recipe (`recipes`) names.
"""
