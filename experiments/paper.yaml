# Tables 3 and 7 and Figure 3 of the MC-BERT paper. BookCorpus cannot be downloaded; add your copy to sources.
corpus:
  sources: [hf://datasets/wikimedia/wikipedia/20231101.en]
  expected_tokens: 4.5e9
pretrain:
  size: base
  flops: 5e19
  checkpoints: [4%, 8%, 16%, 32%, 64%, 100%]
models:
  roberta: {objective: roberta}
  electra: {objective: electra}
  mcbert: {objective: mcbert, candidates: 10, loss_weight: 20}
sweep:
  search: race # grid is the paper's protocol, with four times the trials
