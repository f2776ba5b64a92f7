experiments:
  accuracy: {model: "models/ranker.py:build"}
  profiler: {model: "models/ranker.py:build"}
  hardware: {model: "models/ranker.py:build", parts: [tuning, batch]}
  data_parallel: {model: "models/ranker.py:build", strategies: [ddp, fsdp2]}
  model_parallel: {model: "models/ranker.py:build", cuts: [blocks.1]}
  tensor_parallel:
    model: "models/ranker.py:build"
    plan: {"blocks.*.up": column, "blocks.*.down": row}
  gelu: {uses: experiments/gelu.py, sweep: {size: [1024, 65536, 1048576]}}
  own_strategy: {uses: experiments/own_strategy.py}

claims:
  - {name: no faulty layer, experiment: accuracy, metric: culprits, max: 0}
