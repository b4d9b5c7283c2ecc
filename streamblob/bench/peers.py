"""Other loaders, each called the way its own documents show, to the point where it owns the tensors."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

from .fresh import UnavailableError
from .task import Contender, Load, Task, Tensors


def _each_file(task: Task, load: Callable[[str], Iterable[tuple[str, Any]]]) -> Load:
    return lambda: {name: tensor for path in task.files for name, tensor in load(path)}


def _cloned(tensors: Tensors) -> Iterable[tuple[str, Any]]:
    return ((name, tensor.clone()) for name, tensor in tensors.items())


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _safetensors_load_file(framework: str, backend: str) -> Callable[..., Tensors]:
    load_file: Callable[..., Tensors] = import_module(f"safetensors.{framework}").load_file
    if backend == "mmap":
        return load_file
    if not _takes(load_file, "backend"):
        raise UnavailableError("needs safetensors 0.8")
    return partial(load_file, backend=backend)


def _safetensors_torch(backend: str, task: Task) -> Load:
    load_file = partial(_safetensors_load_file("torch", backend), device=task.device)
    if backend == "mmap" and not task.on_gpu:
        return _each_file(task, lambda path: _cloned(load_file(path)))
    return _each_file(task, lambda path: load_file(path).items())


def _safetensors_numpy(backend: str, task: Task) -> Load:
    load_file = _safetensors_load_file("numpy", backend)
    return _each_file(task, lambda path: load_file(path).items())


def _safetensors_prefetch(task: Task) -> Load:
    safe_open = import_module("safetensors").safe_open
    if not hasattr(safe_open, "prefetch"):
        raise UnavailableError("needs safetensors 0.9")

    def load() -> Tensors:
        # All are started before any is drained, so that the shards are read side by side.
        files = [safe_open(path, "pt", device=task.device) for path in task.files]
        loaders = [file.prefetch() for file in files]
        return {name: tensor for loader in loaders for name, tensor in loader}

    return load


def _torch_load(task: Task, *, mmap: bool = False) -> Load:
    load = partial(import_module("torch").load, map_location=task.device, weights_only=True, mmap=mmap)
    if mmap and not task.on_gpu:
        return _each_file(task, lambda path: _cloned(load(path)))
    return _each_file(task, lambda path: load(path).items())


def _fastsafetensors(task: Task, *, gds: bool = False) -> Load:
    module = import_module("fastsafetensors")
    # Before tensors could own their buffer, leaving the block freed it.
    owned = hasattr(module, "live_allocation_bytes")

    def load() -> Tensors:
        with module.fastsafe_open(task.files, device=task.device, nogds=not gds) as files:
            tensors = {name: files.get_tensor(name) for name in files.keys()}  # noqa: SIM118
            return tensors if owned else dict(_cloned(tensors))

    return load


def _runai(task: Task) -> Load:
    streamer_type = import_module("runai_model_streamer").SafetensorsStreamer
    # Older versions yield views of a buffer that they reuse.
    owned = _takes(streamer_type.stream_files, "owned")

    def load() -> Tensors:
        with streamer_type() as streamer:
            streamer.stream_files(task.files, **({"device": task.device} if owned else {}))
            return {name: tensor.to(task.device, copy=not owned) for name, tensor in streamer.get_tensors()}

    return load


def _instanttensor(task: Task, *, buffered: bool = False) -> Load:
    module = import_module("instanttensor")
    backend = module.BackendPolicy.BUFFERED if buffered else None

    def load() -> Tensors:
        with module.safe_open(task.files, "pt", task.device, backend=backend, copy=True) as files:
            return dict(files.tensors())

    return load


def _flashpack(task: Task) -> Load:
    # Without this, its load to the host is a lazy mapping.
    os.environ["FLASHPACK_CPU_PARALLEL_READ"] = "1"
    module = import_module("flashpack.deserialization")
    return _each_file(
        task, lambda path: module.iterate_from_flash_tensor(*module.read_flashpack_file(path, task.device))
    )


def _tensorizer(task: Task, *, verify_hash: bool = False) -> Load:
    deserializer = import_module("tensorizer").TensorDeserializer

    def load() -> Tensors:
        with deserializer(task.files[0], device=task.device, verify_hash=verify_hash) as tensors:
            return dict(tensors.items())

    return load


def _write_tensorizer(tensors: Tensors, path: str) -> None:
    serializer = import_module("tensorizer").TensorSerializer(path)
    serializer.write_state_dict(tensors)
    serializer.close()


# How torch tensors are saved in each format that only a peer writes.
WRITERS: dict[str, Callable[[Tensors, str], None]] = {
    "torch": lambda tensors, path: import_module("torch").save(tensors, path),
    "flashpack": lambda tensors, path: import_module("flashpack").pack_to_file(tensors, path, None),
    "tensorizer": _write_tensorizer,
}


def _peer(key: str, label: str, prepare: Callable[[Task], Load], *needs: str, **rest: Any) -> Contender:
    layout = needs[0] if needs[0] in WRITERS else "safetensors"
    return Contender(key, label, "peer", prepare, layout, needs, **rest)


_WITH_TORCH = ("safetensors", "torch")
PEERS = (
    _peer("safetensors-mmap", "safetensors, mmap + copy", partial(_safetensors_torch, "mmap"), *_WITH_TORCH),
    _peer("safetensors-pread", "safetensors, pread", partial(_safetensors_torch, "pread"), *_WITH_TORCH),
    _peer("safetensors-prefetch", "safetensors, prefetch", _safetensors_prefetch, *_WITH_TORCH, on="cuda"),
    *(
        _peer(
            f"safetensors-numpy-{backend}",
            f"safetensors.numpy, {backend}",
            partial(_safetensors_numpy, backend),
            "safetensors",
            on="cpu",
        )
        for backend in ("mmap", "pread")
    ),
    _peer("torch-load", "torch.load", _torch_load, "torch"),
    _peer("torch-load-mmap", "torch.load, mmap + copy", partial(_torch_load, mmap=True), "torch"),
    _peer("fastsafetensors", "fastsafetensors", _fastsafetensors, "fastsafetensors", "torch"),
    _peer(
        "fastsafetensors-gds",
        "fastsafetensors, GPUDirect",
        partial(_fastsafetensors, gds=True),
        "fastsafetensors",
        "torch",
        on="cuda",
    ),
    _peer("runai", "Run:ai Model Streamer", _runai, "runai_model_streamer", "torch"),
    _peer("instanttensor", "InstantTensor", _instanttensor, "instanttensor", "torch", on="cuda"),
    _peer(
        "instanttensor-buffered",
        "InstantTensor, buffered",
        partial(_instanttensor, buffered=True),
        "instanttensor",
        "torch",
        on="cuda",
    ),
    _peer("flashpack", "flashpack", _flashpack, "flashpack", "torch"),
    _peer("tensorizer", "tensorizer", _tensorizer, "tensorizer", "torch"),
    _peer(
        "tensorizer-verified",
        "tensorizer, verified",
        partial(_tensorizer, verify_hash=True),
        "tensorizer",
        "torch",
        verified=True,
    ),
)
