import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def sample_data():
    """Return the directory of real scans and sample files, which is not part of the repository."""
    directory = os.environ.get("PCCLEAN_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set PCCLEAN_DATA to the sample data directory")
    return Path(directory)
