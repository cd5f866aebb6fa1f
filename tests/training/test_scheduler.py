"""The scheduler on a simulated clock."""

import math
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import pytest

from ramet.training.scheduler import StepScheduler
from ramet.training.settings import GrpoSettings


@dataclass
class Simulation:
    """Prompts are numbers. `seconds(prompt, attempt)` is how long a group takes, and a step takes 1."""

    settings: GrpoSettings
    supply: int
    seconds: object
    usable: object = lambda prompt: True
    env: object = lambda prompt: "main"
    now: float = 0.0
    drawn: int = 0
    steps: list = field(default_factory=list)
    """(time, step, the age of each member)"""
    running: dict = field(default_factory=dict)
    versions: dict = field(default_factory=dict)
    most_open: int = 0

    def run(self):
        scheduler, learned_at = StepScheduler(self.settings), math.inf
        while scheduler.version < self.settings.max_num_steps:
            self.admit(scheduler)
            if learned_at == math.inf:
                if self.drawn == self.supply and scheduler.empty:
                    break
                if step := scheduler.take(self.now, exhausted=self.drawn == self.supply):
                    self.steps.append(
                        (self.now, step, [scheduler.version - self.versions[key] for key in step.members])
                    )
                    for key in step.restarts:
                        self.start(scheduler, key, attempt=1)
                    learned_at = self.now + 1
                    continue
            self.now = min(learned_at, scheduler.next_change(self.now) or math.inf, *self.running.values())
            assert self.now < math.inf, "the run hangs"
            for key in [key for key, end in self.running.items() if end <= self.now]:
                del self.running[key]
                scheduler.finish(key, self.now, usable=self.usable(int(key)))
            if learned_at <= self.now:
                scheduler.advance()
                learned_at = math.inf
        return self

    def admit(self, scheduler):
        for _ in range(min(scheduler.room(), self.supply - self.drawn)):
            scheduler.start(str(self.drawn), self.env(self.drawn), self.now)
            self.start(scheduler, str(self.drawn), attempt=0)
            self.drawn += 1
        self.most_open = max(self.most_open, len(self.running) + len(scheduler.ready))

    def start(self, scheduler, key, attempt):
        self.running[key], self.versions[key] = self.now + self.seconds(int(key), attempt), scheduler.version

    def ended(self, *kinds):
        return [int(key) for _, step, _ in self.steps for kind in kinds for key in getattr(step, kind)]


def settings(size=4, lag=2, **others):
    return GrpoSettings(num_prompts_per_step=size, max_trajectory_age_steps=lag, **others)


@pytest.mark.parametrize("seed", range(200))
def test_no_hang_no_loss_no_waste_and_nothing_too_old(seed):
    random = Random(seed)
    size, lag, dynamic = random.randint(1, 6), random.randint(0, 4), random.random() < 0.5
    limits = {"use_dynamic_sampling": True, "dynamic_sampling_max_gen_batches": random.randint(1, 5)} if dynamic else {}
    chosen = settings(size, lag, max_num_steps=random.choice([7, 1000]), **limits)
    scale, good = random.choice([0.01, 1, 10]), [random.random() < 0.6 for _ in range(150)]
    run = Simulation(chosen, random.randint(1, 150), lambda *_: scale * random.paretovariate(1), good.__getitem__).run()

    assert sorted(run.ended("members", "replaced", "surplus")) == list(range(run.drawn))
    assert run.drawn == run.supply or len(run.steps) == 7
    assert all(0 <= age <= lag for _, _, ages in run.steps for age in ages)
    assert max(Counter(run.ended("restarts")).values(), default=1) == 1
    assert not dynamic or all(good[prompt] for prompt in run.ended("members"))
    if lag or not dynamic:
        assert not run.ended("surplus") and run.most_open <= (lag + 1) * size
    sizes = [len(step.members) for _, step, _ in run.steps]
    assert max(sizes) <= size and (dynamic or set(sizes[:-1]) <= {size})


@pytest.mark.parametrize("seed", range(20))
def test_without_a_lag_timing_decides_nothing(seed):
    def steps(timing):
        chosen, random = settings(lag=0, use_dynamic_sampling=True, batch_multiplier=1.5), Random(timing)
        run = Simulation(chosen, 60, lambda *_: random.random(), lambda prompt: (prompt * seed) % 3).run()
        return [(step.members, sorted(step.replaced), step.surplus) for _, step, _ in run.steps]

    assert steps(1) == steps(2)


def test_a_slow_environment_keeps_its_share_and_is_never_restarted():
    """Failure mode 27."""
    run = Simulation(settings(), 200, lambda prompt, _: 20 if prompt % 2 else 1, env=lambda prompt: prompt % 2).run()
    trained = [prompt % 2 for prompt in run.ended("members")]
    assert all(abs(sum(trained[:end]) - end / 2) <= 4 for end in range(0, 200, 4)) and not run.ended("restarts")


@pytest.mark.parametrize(("always", "factor", "held_up"), [(False, 2, False), (False, None, True), (True, 2, True)])
def test_a_straggler_holds_up_no_step_and_a_slow_prompt_is_still_trained(always, factor, held_up):
    def seconds(prompt, attempt):
        return 500 if prompt == 41 and (always or not attempt) else 0.5

    run = Simulation(settings(straggler_factor=factor), 100, seconds).run()
    assert 41 in run.ended("members") and (run.now > 500 if held_up else run.now == 25.5)
