experiments:
  script:
    commands:
      baseline: python train.py --lr 3e-4
      fused: python train.py --lr 3e-4 --fused
    processes: 4 # without this, the commands take turns until their ratio is known within 2.5%
  accuracy: {model: "script:train.py --lr 3e-4", autocast: bfloat16}
  profiler: {model: "script:train.py --lr 3e-4"}
