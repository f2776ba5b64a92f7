models:
  baseline: {uses: "models/lm.py:build", mlp: swiglu}
  ours: {uses: "models/lm.py:build", mlp: lean}

experiments:
  accuracy: {model: baseline, candidate: ours, fail_on_fault: true}
  training: {model: [baseline, ours], sweep: {model_args.tokens: [32, 128]}}
  data_parallel: {model: ours, strategies: [fsdp2]}
  tensor_parallel: {model: ours, strategies: [dtensor]}
  model_parallel: {model: ours, schedules: [1f1b], micro_batches: [4]}

claims:
  - {name: same results, experiment: accuracy, metric: culprits, max: 0}
  - {name: no slower, experiment: training, metric: time_ratio, labels: {tokens: 128}, max: 1.05}
