"""The pre-training objectives: their losses, their sampling and their FLOP counts."""
