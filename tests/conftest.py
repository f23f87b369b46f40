import os

import pytest
import torch


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With POLARMESH_TEST_STRICT=1, only the lack of a GPU may skip a test."""
    report = yield
    excused = item.get_closest_marker("gpu") or hasattr(report, "wasxfail")
    if report.skipped and not excused and os.environ.get("POLARMESH_TEST_STRICT") == "1":
        report.outcome = "failed"
        report.longrepr = f"skipped in strict mode: {report.longrepr[2]}"
    return report
