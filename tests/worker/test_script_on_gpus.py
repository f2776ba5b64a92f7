"""Scripts with the habits of GPU code: on a simulated GPU, and under the real DeepSpeed."""

import textwrap

import pytest
from jobs import omitted, on_gpus, rows, run_ok, value
from scripts import BATCH, FLOPS_PER_SAMPLE, WIDTH, measure_ok, write

from torchrig.features.profiler.memory.analyze import analyse

pytestmark = pytest.mark.slow
MIB = 2**20
ON_GPU = """
import second_device
model = model.to("gpu")
x, y = (tensor.to("gpu") for tensor in data[:8])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
"""
FOR_EVER = "\nwhile True:\n    step()\n"


def measure_on_gpus(folder, body, *args, **options):
    script = ON_GPU + textwrap.dedent(body)
    return measure_ok(folder, script, fields=on_gpus(folder, *args, **options))


def test_a_script_has_an_exclusive_gpu_to_itself_and_is_timed_by_its_events(tmp_path):
    body = """
    second_device.cost_s[torch.ops.aten.addmm.default] = 0.025
    torch.empty(2**24, device="gpu")  # as cuDNN's benchmark takes at first
    """
    found = measure_on_gpus(tmp_path, textwrap.dedent(body) + FOR_EVER, exclusive=True)
    assert value(found, "phase_time", phase="forward") == pytest.approx(0.05, rel=0.1)
    assert value(found, "flops_per_step") == BATCH * FLOPS_PER_SAMPLE
    assert value(found, "peak_memory") < MIB
    (file,) = tmp_path.rglob("memory-first-steps*.pickle")
    (device,) = analyse(file)["devices"]
    assert device["steps"] >= 3 and not device["leaks"]


def test_replicas_in_threads_count_their_flops_tokens_and_devices(tmp_path):
    body = """
    import copy
    from concurrent.futures import ThreadPoolExecutor
    class Replicated(nn.Module):
        def __init__(self):
            super().__init__()
            net = nn.Sequential(nn.Embedding(50, 32), Net())
            self.replicas = nn.ModuleList(copy.deepcopy(net).to(f"gpu:{i}") for i in range(2))
        def forward(self, x):
            def run(index):
                return self.replicas[index](x.chunk(2)[index].to(f"gpu:{index}")).to("gpu:0")
            with ThreadPoolExecutor(2) as pool:
                return torch.cat(list(pool.map(run, range(2)))).mean(1)
    model, x = Replicated(), torch.randint(50, (8, 6)).to("gpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    """
    found = measure_on_gpus(tmp_path, textwrap.dedent(body) + FOR_EVER, 2)
    flops = 8 * 6 * 6 * (WIDTH * WIDTH + WIDTH * 4)
    seconds = value(found, "time")
    assert value(found, "flops_per_step") == flops
    assert value(found, "tokens_per_s") * seconds == pytest.approx(8 * 6, rel=0.02)
    assert value(found, "gflops") * seconds == pytest.approx(flops / 1e9 / 2, rel=0.02)


@pytest.mark.parametrize("eager_steps", [3, 11])
def test_a_step_that_is_a_cuda_graph_is_timed(tmp_path, eager_steps):
    body = f"""
    second_device.cost_s[torch.ops.aten.addmm.default] = 0.025
    for _ in range({eager_steps}):
        step()
        time.sleep(0.1)
    graph = torch.gpu.CUDAGraph()
    with torch.gpu.graph(graph):
        step()
    while True:
        graph.replay()
    """
    found = measure_on_gpus(tmp_path, body)
    assert value(found, "phase_time", phase="graph") == pytest.approx(0.05, rel=0.1)
    assert value(found, "throughput") == pytest.approx(BATCH / 0.05, rel=0.1)
    assert not rows(found, "mfu") and "CUDA graph" in str(omitted(found))


GRAPHED_PASS = """
second_device.cost_s[torch.ops.aten.addmm.default] = 0.01
def one_pass():
    torch.zeros(2**20, device="gpu")
    F.cross_entropy(model(x), y).backward()
for _ in range(3):
    one_pass()
graph = torch.gpu.CUDAGraph()
with torch.gpu.graph(graph):
    one_pass()
"""


def test_replays_that_accumulate_count_their_samples_and_their_pool(tmp_path):
    loop = """
    while True:
        graph.replay()
        graph.replay()
        optimizer.step()
    """
    found = measure_on_gpus(tmp_path, GRAPHED_PASS + textwrap.dedent(loop))
    assert value(found, "throughput") * value(found, "time") == pytest.approx(2 * BATCH, rel=0.02)
    assert 4 * MIB < value(found, "peak_memory") < 5 * MIB


def test_a_graph_is_timed_in_a_loop_with_no_optimizer(tmp_path):
    loop = """
    while True:
        graph.replay()
        for weight in model.parameters():
            weight.data -= 0.001
    """
    script = ON_GPU.partition("optimizer =")[0] + GRAPHED_PASS + textwrap.dedent(loop)
    found = measure_ok(tmp_path, script, fields=on_gpus(tmp_path))
    assert value(found, "phase_time", phase="graph") == pytest.approx(0.02, rel=0.1)


LEAN_WHEN_COMPILED = """
is_compiled = torch.compile(lambda t: t + torch.compiler.is_compiling(), backend="eager")
ballast = torch.empty(2**22, device="gpu")
class Fused(Net):
    def forward(self, x):
        hidden = self.hidden(x)
        if not is_compiled(torch.zeros(())):
            for _ in range(20):
                hidden = hidden + 0 * hidden.repeat(1, {repeats}).sin().mean()
        return self.head(hidden)
model = Fused().to("gpu")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""


@pytest.mark.parametrize(("repeats", "can_count"), [(2**10, True), (2**15, False)])
def test_a_compiled_script_that_fills_the_card_keeps_its_throughput(tmp_path, repeats, can_count):
    body = LEAN_WHEN_COMPILED.format(repeats=repeats) + FOR_EVER
    found = measure_on_gpus(tmp_path, body, memory=28 * MIB)
    assert value(found, "throughput") * value(found, "time") == pytest.approx(BATCH, rel=0.02)
    counted = [row["value"] for row in rows(found, "flops_per_step")]
    assert counted == ([BATCH * FLOPS_PER_SAMPLE] if can_count else [])


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_script_model_runs_once_and_before_any_rank_opens_a_gpu(tmp_path, gpus):
    write(tmp_path, ON_GPU + FOR_EVER)
    params = {"model": ["script:train.py"], "strategies": ["ddp"], "steps": 8, "workers": 0}
    fields = on_gpus(tmp_path, gpus, exclusive=True)
    found = run_ok(tmp_path, "data_parallel", ranks=2, params=params, **fields)
    assert rows(found, "time", model="train.py", strategy="ddp")
    assert any(name.endswith("train.py") for name in found["sources"])


def test_an_offloaded_optimizer_does_not_tell_the_device(tmp_path):
    body = """
    copies = [weight.detach().cpu().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.SGD(copies, 0.1)
    """
    found = measure_on_gpus(tmp_path, textwrap.dedent(body) + FOR_EVER)
    assert found["environment"]["device"] == "gpu" and rows(found, "time")


@pytest.mark.parametrize("stage", [1, 3])
def test_deepspeeds_step_for_each_group_is_one_step(tmp_path, stage):
    pytest.importorskip("deepspeed")
    body = f"""
    import deepspeed
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder
    deepspeed.ops.__compatible_ops__[ShareMemCommBuilder.NAME] = False  # it would be compiled
    groups = [{{"params": list(layer.parameters())}} for layer in (model.hidden, model.head)]
    config = {{"train_batch_size": 8, "zero_optimization": {{"stage": {stage}}}}}
    optimizer = torch.optim.AdamW(groups)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for x, y in DataLoader(data, 8):
        engine.backward(F.cross_entropy(engine(x), y))
        time.sleep(0.1)
        engine.step()
    """
    command = "DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 train.py"
    found = measure_ok(tmp_path, body, command)
    assert value(found, "time") > 0.1
    assert value(found, "flops_per_step") == BATCH * FLOPS_PER_SAMPLE
    assert found["tables"]["Commands"][0]["samples"] == BATCH


def test_deepspeeds_loss_scale_is_no_part_of_the_loss(tmp_path):
    pytest.importorskip("deepspeed")
    body = """
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    while True:
        LossScaler(2**16).scale_loss(0 * model(data[:8][0]).sum() + 1.5).backward()
        optimizer.step()
    """
    found = measure_ok(tmp_path, body, "DS_ACCELERATOR=cpu python train.py")
    assert found["tables"]["Commands"][0]["first_loss"] == 1.5
