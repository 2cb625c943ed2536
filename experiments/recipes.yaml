# Both recipes under three objectives at equal FLOPs, each with the same learning-rate search. Sized for two cores.
corpus:
  sources: [{path: hf://datasets/wikimedia/wikipedia/20231101.en, max_files: 1}]
  expected_tokens: 1.5e8
  vocab_size: 2048
  sequence_length: 64
pretrain:
  size: tiny
  flops: 3e13
  checkpoints: [100%]
  batch_size: 32
  search: {ranges: {learning_rate: [3e-4, 6e-3]}, trials: 4, length: 12%, measure: mlm}
models:
  untrained: {objective: untrained, search: }
  roberta-paper: {objective: roberta}
  electra-paper: {objective: electra}
  mcbert-paper: {objective: mcbert}
  roberta-fast: {objective: roberta, recipe: fast}
  electra-fast: {objective: electra, recipe: fast}
  mcbert-fast: {objective: mcbert, recipe: fast}
sweep:
  tasks: [stsb, qnli]
  learning_rates: [2e-4, 6e-4]
  batch_sizes: [32]
  seeds: 3
  race_runs: 4
  epochs: 2
