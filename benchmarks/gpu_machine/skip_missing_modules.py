"""A pytest plugin that skips each test file which imports a package that the machine lacks."""

import re

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector):
    report = yield
    if report.failed and (match := re.search(r"No module named '(\w+)'", str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"{match[1]} is not installed")
    return report
