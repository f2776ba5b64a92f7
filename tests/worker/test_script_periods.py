"""A script's time holds all its recurring training work, and none of its evaluations."""

import random
from statistics import fmean, median

import pytest
import torch
from jobs import rows, value
from scripts import BATCH, FLOPS_PER_SAMPLE, WIDTH, findings, kinds, measure_ok, write

from torchrig.core.record import PARTIAL, doubt
from torchrig.features.script import periods
from torchrig.features.script.passes import RecentPasses

# The script's clock only moves when it sleeps, so every time below is exact.
CLOCK = """
now = 0.0
def sleep(seconds):
    global now
    now += seconds
time.perf_counter = lambda: now + 1e-9 * time.monotonic()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(x=None, samples=8):
    x = torch.randn(samples, 32) if x is None else x
    model(x).square().mean().backward()
    sleep(0.01)
    optimizer.step()
    optimizer.zero_grad()
"""


def timed(folder, loop, **params):
    write(folder, CLOCK + loop)
    return measure_ok(folder, **{"steps": 24} | params)


def noisy(times, seed):
    noise = random.Random(seed)
    return [time * noise.lognormvariate(0, 0.03) for time in times]


@pytest.mark.parametrize("period", [2, 3, 7, 10, 16, 25])
@pytest.mark.parametrize("heavy", [2, 15, 200])
def test_samples_of_whole_periods_have_the_mean_step_as_their_median(period, heavy):
    for seed in range(10):
        times = noisy([1 + heavy * ((step + seed) % period == 0) for step in range(50)], seed)
        found = periods.find_period(times)
        samples = periods.cut_into_samples(times, found, fewest_steps=1)
        step_s = median(fmean(times[index] for index in sample) for sample in samples)
        assert step_s == pytest.approx(1 + heavy / period, rel=0.06)


def test_two_periods_give_the_longer_and_noise_gives_samples_of_few_steps():
    both = [1 + (step % 4 == 0) + 5 * (step % 16 == 0) for step in range(50)]
    assert periods.find_period(noisy(both, 0)) == 16
    for seed in range(50):
        times = noisy([1.0] * 50, seed)
        assert periods.find_period(times) == 1
        assert len(periods.cut_into_samples(times, 1, fewest_steps=1)) == 50


def test_slow_steps_at_random_times_count():
    for seed in range(20):
        chance = random.Random(seed)
        times = [1 + 10 * (chance.random() < 0.15) for _ in range(50)]
        samples = periods.cut_into_samples(times, 1, fewest_steps=1)
        step_s = median(fmean(times[index] for index in sample) for sample in samples)
        assert step_s == pytest.approx(fmean(times), rel=0.021)


def test_a_prompt_is_trained_on_when_an_answer_to_it_is():
    passes = RecentPasses()
    prompts = torch.arange(12).view(2, 6)
    generation = passes.add("policy", prompts, is_in_eval_mode=True, follows_eval_call=True)
    passes.note_training_inputs(torch.ones(4, 10, dtype=torch.long))
    assert generation.is_evaluation(is_in_every_step=False)
    passes.note_training_inputs(torch.cat([prompts, prompts], dim=1).flip(0))
    assert not generation.is_evaluation(is_in_every_step=False)


ROLLOUT = """
while True:
    {before}
    with torch.no_grad():
        states = torch.randn({updates}, 8, 32)
        for state in states:
            model(state)
        sleep(0.02 * {updates})
    {after}
    for state in states[torch.randperm({updates})]:
        train(state)
"""
EVERY_SIXTH = """
held_out = torch.randn(16, 32)
for step in itertools.count(1):
    if step % 6 == 0:
        sleep(0.12)
    train()
    if step % {every} == 0:
        {interruption}
"""
VALIDATION = "model.eval(); torch.no_grad()(model)(torch.randn(8, 32)); sleep(1); model.train()"
LOOPS = {
    "rollouts": ROLLOUT.format(updates=8, before="", after=""),
    "rollouts in eval mode": ROLLOUT.format(
        updates=8, before="model.eval()", after="model.train()"
    ),
    "rollouts after checkpoints": ROLLOUT.format(
        updates=8, before="torch.save({}, 'last.pt'); sleep(1)", after=""
    ),
    "rollouts beyond the steps": ROLLOUT.format(updates=40, before="", after=""),
    "heavy steps and validations": EVERY_SIXTH.format(every=12, interruption=VALIDATION),
    "heavy steps and checkpoints": EVERY_SIXTH.format(
        every=5, interruption="torch.save({}, 'last.pt'); sleep(1)"
    ),
    "a validation with no eval()": EVERY_SIXTH.format(
        every=7, interruption="torch.no_grad()(model)(held_out); sleep(1)"
    ),
    "a validation in every step": EVERY_SIXTH.format(
        every=1,
        interruption="model.eval(); torch.no_grad()(model)(held_out); sleep(1); model.train()",
    ),
    "one slow step in sight": """
for step in itertools.count():
    sleep(0.4 * (step % 20 == 15))
    train()
""",
    "a period that the optimizer states": """
optimizer.param_groups[0]["update_proj_gap"] = 40
for step in itertools.count():
    sleep(0.8 * (step % 40 == 0))
    train()
""",
    "a teacher": """
teacher = Net().eval()
while True:
    with torch.no_grad():
        teacher(torch.randn(8, 32)), sleep(0.02)
    train()
""",
}
QUICK = ("rollouts in eval mode", "heavy steps and validations")


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in LOOPS],
)
def test_a_step_takes_10_ms_and_20_ms_of_recurring_work(tmp_path, name):
    record = timed(tmp_path, LOOPS[name])
    assert value(record, "time") == pytest.approx(0.03, rel=1e-3)
    assert value(record, "throughput") == pytest.approx(BATCH / 0.03, rel=1e-3)
    assert not doubt(rows(record, "time")[0], (PARTIAL,))
    command = record["tables"]["Commands"][0]
    assert command["steps"] % command["period"] == 0
    assert ("evaluation" in kinds(record)) == ("validation" in name)


@pytest.mark.slow
def test_the_flops_of_rollouts_are_spread_over_their_steps(tmp_path):
    record = timed(tmp_path, LOOPS["rollouts"])
    forward_flops = 2 * (WIDTH * WIDTH + WIDTH * 4)
    assert value(record, "flops_per_step") == BATCH * (FLOPS_PER_SAMPLE + forward_flops)


@pytest.mark.slow
def test_a_script_too_short_to_show_its_period_gives_no_verdict(tmp_path):
    loop = "for step in range(40):\n    sleep(1 * (step == 12))\n    train()"
    commands = {"a": "python train.py", "b": "python train.py"}
    record = timed(tmp_path, loop, commands=commands)
    (ratio,) = rows(record, "time_ratio")
    assert doubt(ratio, (PARTIAL,)) and ratio["verdict"] == "inconclusive"
    assert record["tables"]["Commands"][0]["steps"] == 31  # all that the script has
    assert "`steps`" in findings(record, alarm=True)


TOKENS = """
batch, length, words = map(int, sys.argv[1:])
model = nn.Sequential(nn.Embedding(50, 4))
class Wrapper(nn.Module):
    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids)
wrapper = Wrapper()
wrapper.inner = model
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    mask = (torch.arange(length) < words).expand(batch, length)
    wrapper(input_ids=torch.randint(50, (batch, length)), attention_mask=mask).sum().backward()
    sleep(0.01)
    optimizer.step()
"""


@pytest.mark.slow
def test_a_ratio_is_for_equal_work(tmp_path):
    arguments = {"base": "8 32 16", "short": "8 16 16", "packed": "4 64 64", "half": "4 32 16"}
    commands = {name: f"python train.py {words}" for name, words in arguments.items()}
    record = timed(tmp_path, TOKENS, commands=commands, steps=6)
    ratios = {row["labels"]["command"]: row for row in rows(record, "time_ratio")}
    assert {name: (round(row["value"], 3), row.get("per")) for name, row in ratios.items()} == {
        "short": (1, None),  # the same words, without their padding
        "packed": (0.5, "token"),
        "half": (2, "token"),
    }
