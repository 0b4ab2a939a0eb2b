import inspect
from pathlib import Path


def line(fn, marker):
    """The selector of the one line of a function that contains `marker`."""
    fn = inspect.unwrap(fn)
    source, start = inspect.getsourcelines(fn)
    (offset,) = [k for k, text in enumerate(source) if marker in text]
    return f"{Path(inspect.getfile(fn)).name}:{start + offset}"
