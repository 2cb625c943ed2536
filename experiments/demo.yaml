# The whole comparison in a few minutes, on text and tasks that are generated from a small grammar.
corpus:
  sources: [synthetic://corpus.jsonl]
  vocab_size: 512
  sequence_length: 32
pretrain:
  recipe: fast # the paper's recipe needs several times the steps to leave its first plateau
  size: {layers: 2, width: 64}
  flops: 1.5e11
  learning_rate: 1e-2
  seeds: 3 # a significance test needs the variance between pre-training runs
  batch_size: 16
  precision: fp32
models:
  untrained: {objective: untrained}
  roberta: {objective: roberta}
  electra: {objective: electra}
  mcbert: {objective: mcbert}
sweep:
  tasks:
    - {name: topic, train: synthetic://topic/train.csv, dev: synthetic://topic/dev.csv}
    - {name: mood, train: synthetic://mood/train.csv, dev: synthetic://mood/dev.csv}
  learning_rates: [3e-4, 3e-3, 3e-2]
  batch_sizes: [32]
  seeds: 2
  epochs: 2
  precision: fp32
