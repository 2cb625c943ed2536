"""Fine-tuning tasks: their readers, tokenization and metrics. Does not import torch."""
