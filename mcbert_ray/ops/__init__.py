"""Accelerated operations. Each has one signature, a plain PyTorch reference, and faster backends."""

IGNORE_INDEX = -100  # a target that contributes no loss
