"""Benchmarks of pre-training and fine-tuning on one GPU, with Transformers as the peer."""
