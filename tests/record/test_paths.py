from pathlib import Path

import pytest

from covan_jax.capture.files import project_root
from covan_jax.record.paths import Paths


@pytest.fixture
def paths(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    return Paths(Path("/home/ada/net"))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("/home/ada/net/models/gpt.py", "models/gpt.py"),
        ("/home/ada/net/.venv/lib/python3.12/site-packages/flax/core.py", "flax/core.py"),
        ("/home/ada/.pyenv/versions/3.12.1/lib/python3.12/functools.py", "functools.py"),
        ("/home/ada/scratch.py", "scratch.py"),
        ("<ipython-input-3-f00>", "<ipython-input-3-f00>"),
    ],
)
def test_names(paths, file, name):
    assert paths.name(file) == name


def test_two_files_never_share_a_name(paths):
    files = ["/home/ada/net/util.py", "/opt/a/util.py", "/opt/b/util.py"]
    assert len({paths.name(file) for file in files * 2}) == 3


@pytest.mark.parametrize("root", ["/", "/home"])
def test_a_root_above_the_home_folder_does_not_give_the_user_away(paths, root):
    assert Paths(Path(root)).name("/home/ada/net/gpt.py") == "gpt.py"


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ('1 "/home/ada/net/my models/gpt.py"', '1 "my models/gpt.py"'),
        ('12 "/home/ada/.local/bin/train"', '12 "train"'),
        ('source_file="/scratch/ada/x.py" source_line=3', 'source_file="x.py" source_line=3'),
        ("name=kernel at /home/ada/net/k.py:12]", "name=kernel at k.py:12]"),
        ('fmt="saved to /home/ada/out"', 'fmt="saved to ~/out"'),
        ('op_name="jit(f)/home/ada/a.py/mul"', 'op_name="jit(f)/home/ada/a.py/mul"'),
    ],
)
def test_scrub(paths, text, scrubbed):
    assert paths.scrub(f"FileNames\n{text}\n") == f"FileNames\n{scrubbed}\n"


def test_the_project_is_the_nearest_one(tmp_path, monkeypatch):
    (tmp_path / "outer" / "inner" / "src").mkdir(parents=True)
    (tmp_path / "outer" / ".git").mkdir()
    (tmp_path / "outer" / "inner" / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    assert project_root(f"{tmp_path}/outer/inner/src/a.py") == tmp_path / "outer" / "inner"
    assert project_root(f"{tmp_path}/a.py") == tmp_path
