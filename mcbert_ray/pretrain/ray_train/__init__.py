"""Pre-training on Ray Train and Ray Data."""
