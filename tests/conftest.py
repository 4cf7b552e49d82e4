import gc
import os

import pytest
import torch

# The tensors are small and the tests run on several workers, so more threads only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
gc.set_threshold(10_000)  # as in the product's own processes: late imports make many objects, and no garbage


def pytest_collection_modifyitems(items):
    """`make test` deals whole files to its workers. Long ones go first, so that the workers end together."""
    order = ("tests/test_", "tests/conformance/", "tests/fastimpl/", "")
    items.sort(key=lambda item: [item.nodeid.startswith(prefix) for prefix in order].index(True))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # what has been imported never dies, and each full collection would walk it


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report the frozen objects as leaks


@pytest.fixture(scope="session")
def missing():
    """Call with what is absent (a browser, a peer): skips for a user, and fails in CI."""

    def report(what):
        if os.environ.get("CI"):
            pytest.fail(f"CI must provide {what}")
        pytest.skip(f"needs {what}")

    return report
