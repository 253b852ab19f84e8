"""Fails the test during which any process had a fault. `run` loads this into pytest."""

import pytest

from stand_in import take_faults

_LINES_SHOWN = 20


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = yield
    if faults := take_faults().splitlines():
        text = "\n".join(["The CUDA lane found faults:", *faults[:_LINES_SHOWN]])
        if report.failed:
            report.sections.append(("CUDA lane", text))
        else:
            report.outcome, report.longrepr = "failed", text
            vars(report).pop("wasxfail", None)  # or pytest would still exit with success
    return report
