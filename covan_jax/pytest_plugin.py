"""The `covan` fixture. Until a test asks for it, nothing here imports JAX or the rest of covan."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from covan_jax.guards import Guard

_WRITTEN = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("covan").addoption(
        "--covan-update",
        action="store_true",
        help="write the baselines of the covan fixture that are missing or differ",
    )


@pytest.fixture
def covan(request: pytest.FixtureRequest) -> Iterator["Guard"]:
    """Compiles a function for assertions: `covan(fn, *args, target="h100").assert_baseline()`."""
    from covan_jax.guards import Baselines, Guard

    baselines = Baselines(request.path, request.node.nodeid, request.config.option.covan_update)
    yield Guard(baselines)
    request.config.stash.setdefault(_WRITTEN, []).extend(map(str, baselines.written))


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    for path in terminalreporter.config.stash.get(_WRITTEN, []):
        terminalreporter.write_line(f"covan wrote {path}")
