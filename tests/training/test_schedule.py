import numpy as np
import pytest

from pcclean.training.schedule import Schedule


def simulate_run(total_seconds, validation_seconds, startup_seconds):
    """Return the end time, validation count, longest time between saves and last rate factor of one-second steps."""
    schedule, time, validation_count, save_times = Schedule(total_seconds, 0), startup_seconds, 0, [startup_seconds]
    while True:
        rate_factor = schedule.get_learning_rate_factor(1000, time)
        step_end = time = time + 1
        if schedule.is_validation_due(step_end):
            time, validation_count = time + validation_seconds, validation_count + 1
            save_times.append(time)
            if schedule.is_finished(step_end):
                return time, validation_count, np.diff(save_times).max(), rate_factor
            schedule.record_validation(step_end, time)
        elif schedule.is_checkpoint_due(step_end):
            save_times.append(time)
            schedule.record_checkpoint(step_end)


@pytest.mark.parametrize(("total_seconds", "validation_seconds"), [(120, 2), (600, 10), (3600, 1), (3600, 40)])
def test_run_ends_on_time_and_validates_for_a_small_share(total_seconds, validation_seconds):
    end_time, validation_count, max_save_interval, rate_factor = simulate_run(total_seconds, validation_seconds, 20)
    assert end_time == total_seconds
    assert validation_count >= 2
    assert validation_count * validation_seconds <= 0.06 * total_seconds
    assert max_save_interval <= 60 + validation_seconds
    assert 0 < rate_factor < 0.02
