"""What `inspect` and `verify` do with the folder of a series."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import streamblob as sb

from .output import counted, print_json, progress_bar, say, size_text

_IN_A_STORE = re.compile(r"(?i)(?!https?:|hf:)\w+://.*")
_DAMAGE = (sb.ChecksumError, sb.TruncatedError, sb.FormatError, FileNotFoundError)


def steps_at(sources: Sequence[str]) -> dict[int, str]:
    """The path of each step, if the source is a series that has any."""
    if len(sources) > 1 or not (os.path.isdir(sources[0]) or _IN_A_STORE.fullmatch(sources[0])):
        return {}
    run = sb.sync.series(sources[0])
    try:
        steps = run.steps()
    except sb.SourceError:
        return {}  # A file needs no right to list. If the storage is at fault, opening it says so.
    return {step: run.path(step) for step in steps}


def inspect_steps(paths: dict[int, str], as_json: bool) -> None:
    steps = [{"step": step, "path": path, **_described(path)} for step, path in paths.items()]
    if as_json:
        print_json({"ok": True, "format": "series", "steps": steps})
        return
    width = max(len("STEP"), len(str(max(paths))))
    say(f"{'STEP':>{width}}  {'SAVED (UTC)':19}  {'SIZE':>9}  METRICS")
    for each in steps:
        if "damage" in each:
            say(f"{each['step']:>{width}}  DAMAGED: {each['damage']}")
            continue
        saved = f"{datetime.fromtimestamp(each['time'], UTC):%Y-%m-%d %H:%M:%S}"
        notes = [f"{name}={_short(value)}" for name, value in each["metrics"].items()]
        notes += ["(holds NaN)"] * bool(each["nan"])
        say(f"{each['step']:>{width}}  {saved}  {size_text(each['nbytes']):>9}  {' '.join(notes)}".rstrip())
    say("")
    say(f"A series of {counted(len(steps), 'step')}; the newest is {paths[max(paths)]}")


def _short(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _described(path: str) -> dict[str, Any]:
    try:
        with sb.sync.open(path, format="sblob") as opened:
            noted = {key: opened.metadata[key] for key in ("time", "metrics", "nan")}
            return {**noted, "nbytes": sum(info.nbytes for info in opened.tensors.values())}
    except _DAMAGE as error:
        return {"damage": str(error)}
    except KeyError:
        return {"damage": "another checkpoint has taken this step's place"}


def verify_steps(paths: dict[int, str], as_json: bool) -> None:
    """Goes on past a damaged step, and raises one error for all."""
    damage: dict[int, Exception] = {}
    for step, path in paths.items():
        try:
            with progress_bar(f"Verifying step {step}") as progress:
                sb.sync.verify(path, format="sblob", progress=progress)
        except _DAMAGE as error:
            damage[step] = error
        if not as_json:
            say(f"DAMAGED step {step}: {damage[step]}" if step in damage else f"OK step {step}")
    if damage:
        failed = [each for error in damage.values() for each in getattr(error, "damaged", ())]
        listed = ", ".join(map(str, damage))
        raise sb.ChecksumError(
            f"damaged: {len(damage)} of {counted(len(paths), 'step')} ({listed})", damaged=failed
        )
    if as_json:
        print_json({"ok": True, "verified": True, "steps": list(paths)})
    else:
        say(f"OK: verified {counted(len(paths), 'step')}")
