"""A pytest plugin that skips a test which fails for want of an optional package, or of the native module.

It does nothing where the `dev` extra is installed.
"""

import re
from importlib.util import find_spec

import pytest

_OF_EXTRAS = {
    "ray": ["ray"],
    "server": ["av", "fastapi", "llguidance", "PIL", "prometheus_client", "python_multipart", "uvicorn"],
    "train": ["accelerate", "datasets", "tensorboard"],
    "xla": ["jax", "torchax"],
    "dev": [
        *("anthropic", "ipykernel", "jsonschema_rs", "jupyter_client", "openai", "playwright", "schemathesis"),
        *("triton", "trl", "shardwise._native"),
    ],
}


def missing_for(failure):
    """The packages that this text asks for, and that are not installed."""
    extras = re.findall(r"Install the (\w+) extra", failure)
    imported = {*re.findall(r"No module named '([\w.]+)'", failure)}
    return [
        package
        for extra, packages in _OF_EXTRAS.items()
        for package in packages
        if (extra in extras or package in imported) and not find_spec(package)
    ]


def _skipped_if_missing(report):
    if report.failed and (missing := missing_for(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {', '.join(missing)}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_missing((yield))
