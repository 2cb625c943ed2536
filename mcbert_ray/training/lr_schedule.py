"""The learning rate schedule of pre-training and fine-tuning. Does not import torch."""


def get_lr_multiplier(
    step: int, warmup_step_count: int, total_step_count: int, warmup_offset: int = 0
) -> float:
    """Return the fraction of the peak learning rate after `step` updates: linear warmup, then decay.

    Decay is linear to zero at `total_step_count`. With `warmup_offset` 0 the first update has a learning rate
    of zero, as in Transformers. With `warmup_offset` 1, every update has a positive learning rate.
    """
    if step < warmup_step_count:
        return (step + warmup_offset) / warmup_step_count
    return (total_step_count - step) / (total_step_count - warmup_step_count)
