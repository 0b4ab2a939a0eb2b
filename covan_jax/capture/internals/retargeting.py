"""Lowering and compiling for devices that are not there."""

# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-call"

import importlib.util
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from jax._src import sharding_impls
from jax._src.interpreters import mlir, pxla
from jax._src.lib import xla_client

from .lowering import Lowered


def move_to(lowered: Lowered, devices: list[Any]) -> None:
    """Make the lowering compile for other devices. Its module names them by position only."""
    lowering = lowered._lowering
    arguments = lowering.compile_args
    device_list = xla_client.DeviceList(tuple(devices))

    def moved(sharding: Any, aval: Any) -> Any:
        if isinstance(sharding, sharding_impls.UnspecifiedValue):
            return sharding
        tiles = sharding._to_xla_hlo_sharding(getattr(aval, "ndim", 0))
        return sharding_impls.GSPMDSharding(devices, tiles)

    for side in ("in", "out"):
        pairs = zip(arguments[f"{side}_shardings"], arguments[f"global_{side}_avals"])
        arguments[f"{side}_shardings"] = tuple(moved(*pair) for pair in pairs)
    arguments.update(backend=devices[0].client, intermediate_shardings=None, context_mesh=None)
    arguments["host_callbacks"] = ()  # nothing will run
    if "device_assignment" in arguments:
        arguments["device_assignment"] = device_list
    else:
        lowering._device_list = device_list


@contextmanager
def lowering_for(client: Any, device_kind: str) -> Iterator[None]:
    """Let this thread lower and compile for the client of absent devices of that kind."""

    def without_memories(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """After compiling, some releases look for the outputs' memory, which a stand-in lacks."""
        try:
            return read(*args, **kwargs)
        except ValueError as error:
            if "Could not find memory" not in str(error):
                raise
            return None

    with (
        _wrapped(mlir.ModuleContext, "get_backend", lambda *_, **__: client),
        _wrapped(pxla, "get_out_shardings_from_executable", without_memories),
        _as_local_gpu(device_kind),
    ):
        yield


def _as_local_gpu(device_kind: str) -> AbstractContextManager[None]:
    """Newer releases lower a Pallas kernel for the GPU that they find, and fail without one."""
    if importlib.util.find_spec("jax._src.gpu_info") is None:
        return nullcontext()
    gpus = importlib.import_module("jax._src.gpu_info")
    info = gpus._get_gpu_info_impl(gpus.gpu_version_from_device_kind(device_kind))
    return _wrapped(gpus, "get_gpu_info", lambda _: info)


@contextmanager
def _wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this thread alone, send calls of `owner.name` to `wrapper(original, ...)`."""
    original, thread = getattr(owner, name), threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, dispatch)
    try:
        yield
    finally:
        setattr(owner, name, original)
