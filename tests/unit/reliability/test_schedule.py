import signal
from types import SimpleNamespace

import pytest

from stagewise import ConfigError, SaveSchedule
from stagewise.checkpoint.run import schedule as module


def test_saves_come_by_steps_and_by_the_time_since_the_last_one(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 10.0 * step)
    monkeypatch.setattr(module, "time", clock)
    step, saved = 0, []
    with SaveSchedule(every_steps=5, every_seconds=30) as schedule:
        for step in range(1, 12):
            saved += [step] * schedule.decide(step).save
    assert saved == [3, 5, 8, 10]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_means_save_and_stop_until_the_schedule_is_closed(number):
    before = signal.getsignal(number)
    with SaveSchedule() as schedule:
        assert schedule.decide(1) == (False, False, False)
        signal.raise_signal(number)
        signal.raise_signal(number)
        assert schedule.decide(2) == (True, True, False)
    assert signal.getsignal(number) == before


@pytest.mark.parametrize("options", [{"every_steps": -1}, {"every_steps": 0.5}, {"every_seconds": float("nan")}])
def test_a_senseless_interval_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        SaveSchedule(**options).close()
