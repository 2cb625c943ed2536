"""The hyperparameter sweep: fine-tunes every checkpoint on every task, and stores each trial."""
