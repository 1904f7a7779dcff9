import pytest
import torch
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True)
def _use_one_thread(monkeypatch):
    """Limit this process and its children to one thread: on a busy machine, OpenMP threads spin at every barrier."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    thread_count = torch.get_num_threads()
    with threadpool_limits(1):
        torch.set_num_threads(1)
        yield
    torch.set_num_threads(thread_count)
