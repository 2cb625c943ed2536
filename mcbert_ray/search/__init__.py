"""Hyperparameter search for pre-training, with short trials."""
