# BERT-base with WordPiece and next-sentence prediction. Add pretrain.size=large for BERT-large.
corpus:
  sources: [hf://datasets/wikimedia/wikipedia/20231101.en]
  expected_tokens: 4.5e9
  tokenizer: wordpiece
  vocab_size: 30522
pretrain:
  size: base
  steps: 1000000
  checkpoints: [25%, 100%]
models:
  bert: {objective: bert}
sweep: # the grid that BERT's paper suggests
  learning_rates: [2e-5, 3e-5, 5e-5]
  batch_sizes: [16, 32]
  epochs: 3
  seeds: 5
