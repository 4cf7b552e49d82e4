import gc
import os

import pytest
import torch

# The tensors are small and the tests run on several workers, so more threads only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """`make test` deals whole files to its workers. Short ones go last, so that the workers end together."""
    items.sort(key=lambda item: item.nodeid.startswith(("tests/formats/", "tests/refimpl/")))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # what has been imported never dies, and each full collection would walk it


@pytest.fixture(scope="session")
def missing():
    """Call with what is absent (a browser, a peer): skips for a user, and fails in CI."""

    def report(what):
        if os.environ.get("CI"):
            pytest.fail(f"CI must provide {what}")
        pytest.skip(f"needs {what}")

    return report
