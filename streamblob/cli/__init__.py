"""The `streamblob` command. Exit status: 0 fine, 1 damaged or unreadable, 2 wrong usage, 3 different."""

from __future__ import annotations

from typing import Annotated

import typer

import streamblob

from .bench import bench
from .caching import cache, prefetch
from .diff import diff
from .inspect import inspect
from .reading import load, verify
from .writing import convert, seal

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (load, inspect, diff, verify, seal, convert, prefetch, cache, bench):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"streamblob {streamblob.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Load, check and convert model checkpoints."""


def main() -> None:
    app(prog_name="streamblob")
