import itertools
import threading

from pcclean.training.step import echo_batches


def test_echo_batches_repeats_a_bounded_number_while_the_source_blocks():
    is_released = threading.Event()

    def generate_batches():
        yield 0
        assert is_released.wait(30)
        yield from itertools.count(1)

    batches = echo_batches(generate_batches())
    assert list(itertools.islice(batches, 4)) == [0] * 4
    is_released.set()
    assert next(batches) == 1
    later = list(itertools.islice(batches, 100))
    assert set(later) | {0, 1} == set(range(max(later) + 1))
    assert max(later) >= 25
