"""`coldrank doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from coldrank.commands.options import EngineOption, NativePathOption
from coldrank.engines.base import Device, EngineOptions


def doctor(
    bundle: Annotated[Path | None, typer.Argument(help="A bundle to check and score with.")] = None,
    device: Annotated[Device, typer.Option(help="With cuda, running on the CPU is a fault.")] = "auto",
    engine: EngineOption = "auto",
    native_path: NativePathOption = None,
) -> None:
    """Say which device and libraries are really in use. The exit status is 1 if something is broken."""
    from coldrank.diagnosis import diagnose

    healthy = True
    for finding in diagnose(bundle, EngineOptions(device=device, engine=engine, native_path=native_path)):
        typer.echo(f"{finding.subject:<16} {'FAULT: ' if finding.fault else ''}{finding.state}")
        if finding.fix:
            typer.echo(f"{'':<16} -> {finding.fix}")
        healthy &= not finding.fault
    raise typer.Exit(0 if healthy else 1)
