"""The `covan` fixture. Until a test asks for it, nothing here imports JAX or the rest of covan."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from covan_jax.guards import Guard

_REMARKS = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("covan").addoption(
        "--covan-update",
        action="store_true",
        help="write the baselines of the covan fixture that are missing, differ or are of format 1",
    )


@pytest.fixture
def covan(request: pytest.FixtureRequest) -> Iterator["Guard"]:
    """Compiles a function for assertions: `covan(fn, *args, target="h100").assert_baseline()`."""
    from covan_jax.guards import Baselines, Guard

    baselines = Baselines(request.path, request.node.nodeid, request.config.option.covan_update)
    yield Guard(baselines)
    written = [f"covan wrote {path}" for path in baselines.written]
    remarks = [f"covan: {remark}" for remark in baselines.remarks]
    request.config.stash.setdefault(_REMARKS, []).extend(written + remarks)


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    for line in terminalreporter.config.stash.get(_REMARKS, []):
        terminalreporter.write_line(line)
