"""Training components that defences and the training loop share: hyperparameters, budgets, augmentation, Muon."""
