"""What only a GPU can show. `make test-gpu` runs these tests, and CI does not."""

import pytest
import torch


@pytest.fixture(autouse=True)
def needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("this machine has no GPU")
