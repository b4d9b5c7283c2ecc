"""The arguments and options that several commands share."""

from __future__ import annotations

import fnmatch
import re
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import typer

Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="SOURCE...", help="A file, folder, index, URL or - for standard input; or shards."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]
Format = Annotated[str | None, typer.Option("--format", help="The format, where the content does not tell.")]
Device = Annotated[str, typer.Option(help="cpu, pinned, cuda, cuda:N or saved.")]
Dtype = Annotated[
    Literal["float16", "bfloat16", "float32", "float64"] | None, typer.Option(help="Cast float tensors.")
]
Select = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Only tensors whose names match; may be repeated.")
]
Rebuild = Annotated[
    bool, typer.Option("--rebuild", help="Take a pickled module as its state dict, and make standard types.")
]
Verify = Annotated[
    Literal["auto", "require", "off"],
    typer.Option(help="Check what checksums there are, demand them, or skip."),
]


def source_of(arguments: Sequence[str]) -> Any:
    if list(arguments) == ["-"]:
        if sys.stdin.isatty():
            raise ValueError("- reads a checkpoint from standard input, which is a terminal")
        return sys.stdin.buffer
    return arguments[0] if len(arguments) == 1 else list(arguments)


def device_of(argument: str) -> str:
    if not re.fullmatch(r"cpu|pinned|saved|cuda(:\d+)?", argument):
        raise ValueError(f"unknown device {argument!r}; use cpu, pinned, cuda, cuda:N or saved")
    return argument


def target_of(argument: str) -> Any:
    if argument == "-" and sys.stdout.isatty():
        raise ValueError("- writes a checkpoint to standard output, which is a terminal")
    return sys.stdout.buffer if argument == "-" else argument


def matcher(patterns: Sequence[str] | None) -> Callable[[str], bool] | None:
    if not patterns:
        return None
    return lambda name: any(name == each or fnmatch.fnmatchcase(name, each) for each in patterns)
