"""The stages of a dump as modules, parsed in this process or ahead of it in another."""

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from hlo.dump import Stage
from hlo.errors import HloError
from hlo.ir import Module
from hlo.parser import Parser, parse
from hlo.transfer import Receiver, Sender


def parse_stages(stages: Iterable[Stage]) -> Generator[Module, None, None]:
    """Read and parse stages in turn, with one `Parser`.

    Args:
        stages: Those of one compilation, in order. Each is asked for when it is needed.

    Yields:
        A module for each. It is the same object as the one before if the text is the same.

    Raises:
        HloError: A stage cannot be read or parsed.

    Example:
        >>> first, *_, last = parse_stages(hlo.open_dump("dump").stages)
        >>> first.name, first is last
        ('jit_step', False)
    """
    parser, text = Parser(), None
    for stage in stages:
        earlier, text = text, stage.read()
        changed = text != earlier
        del earlier  # it can be a large part of all the memory in use
        if changed:
            module = parser.parse(text, str(stage.path))
        yield module


def parse_stages_ahead(stages: Sequence[Stage]) -> Generator[Module, None, None]:
    """As `parse_stages`, but another process parses the later stages while the earlier are used.

    That process takes a tenth of a second to start, and ends when this generator is closed.

    Args:
        stages: Those of one compilation, in order; at least one.

    Yields:
        What `parse_stages` does, with the same objects shared among the modules.

    Raises:
        HloError: A stage cannot be read or parsed.

    Example:
        >>> stages = hlo.open_dump("dump").stages
        >>> len(list(parse_stages_ahead(stages))) == len(stages)
        True
    """
    command = [sys.executable, "-P", "-c", "from hlo.stages import _serve; _serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    # In a session of its own, Ctrl-C reaches only this process.
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True
    ) as worker:
        assert worker.stdin and worker.stdout
        try:
            with worker.stdin:
                pickle.dump(stages, worker.stdin)
            # Both processes parse the first stage, so that this one need not wait for the other.
            module = parse(stages[0].read(), str(stages[0].path))
            receiver = Receiver(module)
            yield module
            for _ in stages[1:]:
                message = pickle.load(worker.stdout)
                if isinstance(message, HloError):
                    raise message
                if message:
                    module = receiver.unpack(message)
                del message
                yield module
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise HloError(
                f"the process that parses the stages ended early, with status {worker.wait()}"
            ) from None
        finally:
            worker.kill()


def _serve() -> None:
    """The other process. A thread does the writing, so that parsing never waits for the reader."""
    gc.disable()
    with ThreadPoolExecutor(1) as writer:
        for message in _messages(pickle.load(sys.stdin.buffer)):
            writer.submit(_write, message)
    os._exit(0)


def _messages(stages: Sequence[Stage]) -> Generator[bytes, None, None]:
    """For each stage but the first: what is new in it, None if nothing is, or an error."""
    modules = parse_stages(stages)
    try:
        earlier = next(modules)
        sender = Sender(earlier)
        for module in modules:
            yield pickle.dumps(None if module is earlier else sender.pack(module))
            earlier = module
    except HloError as error:
        yield pickle.dumps(HloError(str(error)))


def _write(message: bytes) -> None:
    sys.stdout.buffer.write(message)
    sys.stdout.buffer.flush()
