# What `snakemake --cores 1 report` runs. docs/reference.md lists every key and parameter.

preset: auto # smoke (tests), quick (auto on a CPU) or full (auto on a GPU)
device: auto # or a torch device type: cpu, cuda, xla, mps, xpu, npu
runtime: auto # docker, podman, apptainer, singularity or host
seed: 0
results: results

container:
  image: null # any image that has PyTorch, instead of ours
  base_image: null # build ours on this, instead of the pinned CUDA image
  cuda: auto # or 13.0, or 12.6 for a V100 or a driver before 580
  packages: [] # extra pip requirements for ours
  build_args: [] # these two go to the engine word for word
  run_args: []

# Names for models, for use as `model` below. Other keys go to the model's function.
models: {} # {ours: {uses: "models/lm.py:build", width: 512}, small: {uses: llama, layers: 4}}

# Exactly these run. `--config only=precision,profiler` narrows the list.
experiments:
  training: {} # {model: [small, ours], variants: [autocast, compile]}
  precision: {} # {sizes: [1024], dtypes: [float32, bfloat16]}
  # `resnet` follows the preset: a small one on CPUs, and ResNet-18 or ResNet-50 on GPUs.
  hardware: {model: [mlp, resnet]}
  profiler: {}
  accuracy: {} # {model: "models/mine.py:build"}
  data_parallel: {model: [mlp, resnet]} # {ranks: 4}
  model_parallel: {model: [mlp, resnet]}
  tensor_parallel: {} # {ranks: 4} adds the 2 x 2 mesh
  collectives: {}
  # script: {commands: {baseline: python train.py, fused: python train.py --fused}}
  # convergence: {model: ours, variants: [autocast], seeds: 5, margin: 0.01}
  # kernels: {reference: "norm.py:rms_norm", candidates: {fused: "norm.py:fused"}, inputs: "norm.py:inputs"}
  # expert_parallel: {model: moe}
  # context_parallel: {model: llama, mesh: {dp: 2, cp: 2}}
  # inference: {}
  # forecast: {model: ours, gpu: h100-80gb, gpus: 64, batch: 512}
  # mine: {uses: experiments/mine.py, sweep: {n: [1, 2, 4]}}
