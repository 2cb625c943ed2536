"""Code shared by pre-training and fine-tuning: optimizer, precision, backends, streams and CUDA graphs."""
