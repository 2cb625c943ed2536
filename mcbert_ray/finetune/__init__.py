"""Fine-tuning: one checkpoint on one task, with one set of hyperparameters. Needs no Ray."""
