# The comparison at a size meant for an evening on one GPU: a tenth of Wikipedia, and GLUE's smaller tasks.
corpus:
  sources: [{path: hf://datasets/wikimedia/wikipedia/20231101.en, max_files: 4}]
  expected_tokens: 5e8
  sequence_length: 128
pretrain:
  size: small
  flops: 1e17
  checkpoints: [25%, 100%]
  batch_size: 256
models:
  untrained: {objective: untrained}
  roberta: {objective: roberta}
  electra: {objective: electra}
  mcbert: {objective: mcbert}
sweep:
  tasks: [cola, sst2, mrpc, stsb, qnli, rte]
  learning_rates: [1e-4, 2e-4, 3e-4]
  batch_sizes: [32]
  seeds: 3
  epochs: 3
