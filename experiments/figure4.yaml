# Figure 4 of the MC-BERT paper: the number of candidates, and the weight of the question's loss.
corpus:
  sources: [hf://datasets/wikimedia/wikipedia/20231101.en]
  expected_tokens: 4.5e9
pretrain:
  size: base
  flops: 5e19
  checkpoints: [4%, 8%, 16%, 32%, 64%, 100%]
models:
  k10-weight20: {objective: mcbert, candidates: 10, loss_weight: 20}
  k10-weight50: {objective: mcbert, candidates: 10, loss_weight: 50}
  k100-weight20: {objective: mcbert, candidates: 100, loss_weight: 20}
  k100-weight50: {objective: mcbert, candidates: 100, loss_weight: 50}
sweep:
  tasks: [rte]
