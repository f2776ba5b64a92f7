import functools
import itertools
import math
import random
import threading

import pytest

import torchrig
from torchrig.worker.timing.clocks import Clock


class Fake(Clock):
    """Work is queued, as on a GPU, and takes its time only when someone waits for it."""

    def __init__(self):
        self.time_s, self.queued_s, self.order = 0.0, 0.0, []

    def now(self):
        return self.time_s

    def synchronize(self):
        self.time_s, self.queued_s = self.time_s + self.queued_s, 0.0

    def work(self, seconds, name=None):
        def call():
            self.order.append(name)
            self.queued_s += seconds() if callable(seconds) else seconds

        return call


def test_queued_work_is_waited_for_and_set_up_is_not_timed():
    clock = Fake()
    variant = torchrig.Variant(clock.work(0.002), setup=clock.work(0.01))
    assert torchrig.measure({"a": variant}, clock=clock)["a"].value == pytest.approx(0.002)


def test_a_slow_start_is_left_out():
    clock, calls = Fake(), itertools.count()
    slow = clock.work(lambda: 0.002 * (1 + 5 * math.exp(-next(calls) / 20)))
    timings = torchrig.measure({"a": slow}, clock=clock)
    assert max(timings.samples["a"]) < 0.0022


def test_drift_cancels_in_the_ratio_and_is_reported():
    clock = Fake()
    both = {
        name: clock.work(lambda k=k: k * 0.002 * (1 + clock.time_s / 2))
        for name, k in (("a", 1), ("b", 1.05))
    }
    timings = torchrig.measure(both, clock=clock)
    assert timings.ratio("b", "a").value == pytest.approx(1.05, abs=0.005)
    assert timings.ratio("b", "a").verdict == "slower"
    assert "drift" in timings.warnings["a"][0]


def verdicts(factor, noise, trials):
    found = []
    for seed in range(trials):
        clock, rng = Fake(), random.Random(seed)

        def cost(rng=rng):
            return 0.002 * rng.lognormvariate(0, noise) * (8 if rng.random() < 0.05 else 1)

        both = {"a": clock.work(cost), "b": clock.work(lambda cost=cost: factor * cost())}
        found.append(torchrig.measure(both, clock=clock, seed=seed).ratio("b", "a").verdict)
    return found


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.2])
def test_early_stopping_and_spikes_raise_few_false_alarms(noise):
    found = verdicts(1.0, noise, 100)
    assert found.count("faster") + found.count("slower") <= 6


def test_five_percent_is_found_and_half_a_percent_is_the_same():
    assert verdicts(1.05, 0.05, 40).count("slower") == 40
    assert set(verdicts(1.005, 0.002, 10)) == {"same"}


def test_it_stops_when_narrow_or_when_the_budget_is_spent():
    quiet, noisy, rng = Fake(), Fake(), random.Random(0)
    torchrig.measure({"a": quiet.work(0.001)}, 10, clock=quiet)
    torchrig.measure({"a": noisy.work(lambda: rng.uniform(0.001, 0.03))}, 2, clock=noisy)
    assert quiet.time_s < 1
    assert noisy.time_s == pytest.approx(2, abs=0.05)


def test_short_calls_are_timed_in_blocks():
    clock = Fake()
    timings = torchrig.measure({"a": clock.work(1e-5)}, clock=clock)
    assert timings.calls_per_block["a"] >= 100
    assert timings["a"].value == pytest.approx(1e-5)


def test_the_order_is_interleaved_random_and_seeded():
    def order(seed):
        clock = Fake()
        torchrig.measure({name: clock.work(0.002, name) for name in "ab"}, clock=clock, seed=seed)
        return "".join(clock.order)

    assert order(1) == order(1) != order(2)
    assert {order(1)[i : i + 2] for i in range(0, len(order(1)), 2)} == {"ab", "ba"}


def test_too_few_samples_are_warned_of():
    clock = Fake()
    assert "too few" in torchrig.measure({"a": clock.work(5)}, clock=clock).warnings["a"][0]


def test_a_result_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match="Pass the function"):
        torchrig.measure({"a": 3})


def test_clocks_are_read_while_the_load_still_runs():
    class Throttling(Clock):
        has_state = True

        def state(self):
            called.clear()
            return {"throttled": ["power cap"] if called.wait(10) else []}

    called = threading.Event()
    timings = torchrig.measure({"load": called.set}, 0.01, clock=Throttling())
    assert "the device was throttled: power cap" in timings.warnings["load"]


def generator():
    yield


async def coroutine():
    pass


async def async_generator():
    yield


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "lazy",
    [
        generator,
        coroutine,
        async_generator,
        lambda: generator(),
        functools.partial(coroutine),
        lambda: map(abs, [1]),
        itertools.count,
    ],
)
def test_a_call_or_a_setup_that_leaves_its_work_undone_is_refused(lazy):
    with pytest.raises(TypeError, match=r"^variant 'lazy' returned a lazy"):
        torchrig.measure({"lazy": lazy}, 0.01, clock=Clock())
    with pytest.raises(TypeError, match=r"^the setup of variant 'lazy' returned a lazy"):
        torchrig.measure({"lazy": torchrig.Variant(int, setup=lazy)}, 0.01, clock=Clock())


def test_finished_results_are_timed():
    calls = {"list": lambda: list(generator()), "over a list": lambda: iter([1])}
    assert torchrig.measure(calls, 0.01, clock=Clock()).samples.keys() == calls.keys()
