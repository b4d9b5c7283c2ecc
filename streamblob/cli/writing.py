"""`streamblob seal` and `streamblob convert`."""

from __future__ import annotations

from typing import Annotated

import typer

import streamblob as sb

from . import options
from .output import (
    counted,
    exit_on_error,
    print_json,
    progress_bar,
    report_json,
    say,
    say_passed_over,
    speed_text,
)


def seal(
    sources: options.Sources,
    replace: Annotated[
        bool, typer.Option("--replace", help="Trust the files as they are now, and outdate their tables.")
    ] = False,
    sha256: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]HEX", help="Seal only if the file has this hash; one for each file."),
    ] = None,
    format_name: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """Write NAME.crc32 beside each file that has no checksums. The file itself is never touched."""
    with exit_on_error(as_json):
        digests = {name: digest for name, _, digest in (each.rpartition("=") for each in sha256 or ())}
        if "" in digests and len(sha256 or ()) > 1:
            raise ValueError("several --sha256 options must each name their file: NAME=HEX")
        with progress_bar("Sealing") as progress:
            report = sb.sync.seal(
                options.source_of(sources),
                replace=replace,
                sha256=digests.get("", digests or None),
                format=format_name,
                progress=progress,
            )
        if as_json:
            print_json(report_json(report))
            return
        say_passed_over(report.passed_over, " (checked if it has checksums)")
        for table in report.written:
            say(f"Wrote {table}")
        done = "Sealed" if report.written else "Has checksums already, and they pass:"
        say(f"{done} {speed_text(report.bytes_read, report.seconds)}")


def convert(
    source: Annotated[str, typer.Argument(help="A file, folder, index, URL, or - for standard input.")],
    target: Annotated[
        str, typer.Argument(help="A file, a folder for shards, a URL, or - for standard output.")
    ],
    dtype: options.Dtype = None,
    select: options.Select = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For a folder, as in 5GB.")
    ] = None,
    chunk_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Bytes under one checksum.")] = None,
    verify: options.Verify = "auto",
    rebuild: options.Rebuild = False,
    format_name: Annotated[
        str | None, typer.Option("--format", help="The target's, if not by its suffix.")
    ] = None,
    source_format: Annotated[str | None, typer.Option(help="The source's, if not by its content.")] = None,
    as_json: options.Json = False,
) -> None:
    """Rewrite a checkpoint in another format, dtype or sharding, checking the source on the way."""
    # Standard output may be the checkpoint itself.
    aside = target == "-"
    with exit_on_error(as_json, aside=aside):
        with progress_bar("Converting") as progress:
            report = sb.sync.convert(
                options.source_of([source]),
                options.target_of(target),
                dtype=dtype,
                select=options.matcher(select),
                max_shard_size=max_shard_size,
                chunk_size=chunk_size,
                verify=verify,
                rebuild=rebuild,
                format=format_name,
                source_format=source_format,
                progress=progress,
            )
        if as_json:
            print_json(report_json(report), aside=aside)
            return
        say_passed_over(report.passed_over, aside=aside)
        wrote = report.written[0] if len(report.written) == 1 else counted(len(report.written), "file")
        outcome = "verified" if report.verified else "NOT verified"
        say(
            f"Wrote {wrote}: {speed_text(report.bytes_delivered, report.seconds)}, source {outcome}",
            aside=aside,
        )
