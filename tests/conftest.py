import os
from pathlib import Path

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party dumps and the independent scorer, kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        if os.environ.get("CI") == "true":
            pytest.fail(f"{folder} is missing, and in CI no test may skip for that", pytrace=False)
        pytest.skip("needs the ../shared folder, which is not part of the project")
    return folder
