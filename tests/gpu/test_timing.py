"""The stopwatch, on a simulated stream whose true times are known."""

import itertools
import random

import pytest

from gemmtune.tuner.gpu.timing.rounds import compare_rounds
from gemmtune.tuner.gpu.timing.single import FlushedLap, LaunchTimer
from gemmtune.tuner.gpu.timing.stopwatch import Stopwatch

SEPARATOR_US = 1.5


class SimulatedQueue:
    def __init__(self, slowness=lambda now_us: 1.0):
        self.now_us, self.slowness, self.last = 0.0, slowness, None

    def kernel(self, name, us, overlap_us=0.0):
        """It saves `overlap_us` when it directly follows a launch of its own."""

        def launch():
            self.now_us += (us - overlap_us * (self.last == name)) * self.slowness(self.now_us)
            self.last = name

        return launch

    def capture(self, calls):
        return lambda: [call() for call in calls]

    def mark(self):
        return self.now_us

    def has_passed(self, mark):
        return False

    def elapsed_us(self, start, end):
        return end - start

    def flush_cache(self):
        self.kernel("flush", 50)()

    def pause(self, us):
        self.kernel("pause", us)()

    def separate(self):
        self.kernel("separator", SEPARATOR_US)()


def race(queue, contenders, flush=False):
    samples = Stopwatch(queue).race(contenders, 21, flush=flush)
    return {name: sample.time_us for name, sample in samples.items()}


@pytest.mark.parametrize("flush", [False, True])
def test_a_time_is_that_of_one_launch_without_the_separator_or_the_flush(flush):
    queue = SimulatedQueue()
    contenders = {"few": [queue.kernel("few", 40)] * 3, "many": [queue.kernel("many", 10)] * 50}
    assert race(queue, contenders, flush) == pytest.approx({"few": 40, "many": 10})


def test_no_config_wins_by_overlapping_its_own_launches():
    queue = SimulatedQueue()
    contenders = {
        "steady": [queue.kernel("steady", 10)] * 20,
        "overlapping": [queue.kernel("overlapping", 10.5, overlap_us=2)] * 20,
    }
    assert race(queue, contenders) == pytest.approx({"steady": 10, "overlapping": 10.5})


@pytest.mark.parametrize("seed", range(20))
def test_one_config_entered_twice_agrees_when_a_power_cap_splits_the_rounds(seed):
    cap_at_us = random.Random(seed).uniform(0.4, 0.6) * 22 * 3 * 10 * 105
    queue = SimulatedQueue(lambda now_us: 1.14 if now_us > cap_at_us else 1.0)
    times = race(queue, {name: [queue.kernel(name, 104)] * 10 for name in "abc"})
    assert all(
        abs(one / other - 1) < 0.01 for one, other in itertools.permutations(times.values(), 2)
    )


def test_plain_medians_would_fall_on_either_side_of_the_split():
    laps = {"a": [104.0] * 11 + [118.0] * 10, "b": [104.0] * 10 + [118.0] * 11}
    assert {sample.time_us for sample in compare_rounds(laps, "a").values()} == {104.0}


def test_a_few_disturbed_rounds_move_no_time():
    laps = {"a": [10.0] * 19 + [50.0, 2.0], "b": [90.0, 1.0] + [12.0] * 19}
    assert [sample.time_us for sample in compare_rounds(laps, "a").values()] == [10.0, 12.0]


def test_a_noisy_race_goes_on_for_more_rounds():
    def ended_at(noise):
        draw = random.Random(0)
        queue = SimulatedQueue(lambda now_us: draw.uniform(1 - noise, 1 + noise))
        race(queue, {name: [queue.kernel(name, 100)] for name in "ab"})
        return queue.now_us

    assert ended_at(0.1) > 2 * ended_at(0.0)


def test_single_launches_wait_for_longer_until_the_host_keeps_ahead():
    queue = SimulatedQueue()
    lap, launch, began = FlushedLap(queue), queue.kernel("timed", 20), [0.0]
    # The host needs 400 us to queue the flush and the launch.
    queue.has_passed = lambda mark: mark - began[0] < 400

    def launcher(name, around):
        began[0] = queue.now_us
        around(launch)

    samples = LaunchTimer(lap, launcher).final(["a", "b"])
    assert [sample.time_us for sample in samples.values()] == [20, 20]
    assert queue.now_us - began[0] >= 420


def test_a_slow_moment_of_the_host_lengthens_only_the_next_few_laps():
    queue = SimulatedQueue()
    lap, launch = FlushedLap(queue), queue.kernel("timed", 20)
    queue.has_passed = lambda mark: True
    assert [lap(launch) for _ in range(5)] == [None, None, None, 20, 20]
    queue.has_passed, began = lambda mark: False, queue.now_us
    assert [lap(launch) for _ in range(500)] == pytest.approx([20] * 500)
    assert (queue.now_us - began) / 500 < 250
