"""The time plan of a run: its learning rate, and when it validates, saves and ends. Times are seconds of the run."""

_MAX_CHECKPOINT_INTERVAL_SECONDS = 60
_VALIDATION_TIME_FRACTION = 0.04
_WARMUP_STEPS = 60
_DECAY_FRACTION = 0.8


class Schedule:
    def __init__(self, total_seconds: float, elapsed_seconds: float) -> None:
        self._total_seconds = self._last_step_time = total_seconds
        self._checkpoint_interval = min(_MAX_CHECKPOINT_INTERVAL_SECONDS, total_seconds / 4)
        # The first validation is early, because its duration determines the later times.
        self._validation_time = self._checkpoint_time = elapsed_seconds + self._checkpoint_interval

    def get_learning_rate_factor(self, step_count: int, time: float) -> float:
        """Return the fraction of the peak rate: a linear warmup, then a linear decay to zero at the last step."""
        remaining_fraction = max(0.0, 1 - time / self._last_step_time)
        return min(1, (step_count + 1) / _WARMUP_STEPS) * min(1, remaining_fraction / _DECAY_FRACTION)

    def is_finished(self, time: float) -> bool:
        """Return whether only the time for the final validation remains."""
        return time >= self._last_step_time

    def is_validation_due(self, time: float) -> bool:
        return time >= self._validation_time or self.is_finished(time)

    def is_checkpoint_due(self, time: float) -> bool:
        return time >= self._checkpoint_time

    def record_validation(self, start_time: float, end_time: float) -> None:
        """Plan the next validation and the last step from the duration of a validation, which also saves."""
        duration = end_time - start_time
        self._last_step_time = max(self._total_seconds - duration, end_time)
        interval = max(self._checkpoint_interval, duration / _VALIDATION_TIME_FRACTION)
        is_near_end = end_time + 1.5 * interval > self._last_step_time
        self._validation_time = self._last_step_time if is_near_end else end_time + interval
        self.record_checkpoint(end_time)

    def record_checkpoint(self, time: float) -> None:
        self._checkpoint_time = time + self._checkpoint_interval
