"""Python imports this before the script. It removes its own traces, and waits for `import jax`.

JAX is not imported here: the script may have settings to make first.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)


class _AfterJax:
    """An import hook that serves once."""

    def __init__(self, settings: str) -> None:
        self._settings = settings

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "jax":
            return None
        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_watch(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            try:
                from covan_jax.running.watcher import start

                start(self._settings)
            except (ImportError, AttributeError) as error:  # the script still has to run
                print(f"covan: cannot watch this release of JAX: {error}", file=sys.stderr)

        spec.loader.exec_module = execute_and_watch
        return spec  # type: ignore[no-any-return]


def _leave_paths() -> None:
    sys.path.remove(_HERE)
    _, separator, own = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if separator:
        os.environ["PYTHONPATH"] = own


def _import_file(name: str, file: str) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _start() -> None:
    _leave_paths()
    # The covan that started this process, whatever the script's folder holds.
    _import_file("covan_jax", os.path.normpath(f"{_HERE}/../../__init__.py"))
    from covan_jax.running.notes import VARIABLE

    sys.meta_path.insert(0, _AfterJax(os.environ.pop(VARIABLE)))
    hidden = importlib.machinery.PathFinder.find_spec(__name__)
    if hidden and hidden.origin:
        _import_file(__name__, hidden.origin)


if __name__ == "sitecustomize":
    _start()
