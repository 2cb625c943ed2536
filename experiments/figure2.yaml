# Figure 2 of the MC-BERT paper: ELECTRA with an easier and a harder task, early in a long schedule.
corpus:
  sources: [hf://datasets/wikimedia/wikipedia/20231101.en]
  expected_tokens: 4.5e9
pretrain:
  size: base
  steps: 1000000
  checkpoints: [2%, 5%, 10%, 20%] # training stops at the last: step 200,000
models:
  electra: {objective: electra}
  electra-sample: {objective: electra-sample}
  electra-complex: {objective: electra-complex}
sweep:
  tasks: [cola, rte, stsb]
