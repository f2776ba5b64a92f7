models:
  baseline: {uses: "models/lm.py:build", mlp: swiglu}
  ours: {uses: "models/lm.py:build", mlp: lean}

experiments:
  accuracy: {model: baseline, candidate: ours}
  training: {model: [baseline, ours], sweep: {model_args.tokens: [32, 128]}}
  data_parallel: {model: ours, strategies: [fsdp2]}
  tensor_parallel: {model: ours, strategies: [dtensor]}
  model_parallel: {model: ours, schedules: [1f1b], micro_batches: [4]}

claims:
  - {name: same results, experiment: accuracy, metric: culprits, max: 0}
  - {name: no slower, experiment: training, metric: time_ratio, labels: {tokens: 128}, max: 1.05}

names: {ours: Ours, baseline: SwiGLU, tokens: Sequence length, model: Model}
figures:
  speed: {experiment: training, metric: tokens_per_s, x: tokens, series: model}
  memory: {experiment: training, metric: peak_memory, x: tokens, series: model, kind: bar}
tables:
  main: {experiment: training, metrics: [tokens_per_s, mfu], rows: model, columns: tokens, width: 2}
