"""`coldrank events export`."""

from pathlib import Path
from typing import Annotated

import typer

from coldrank.commands.events import State
from coldrank.s3 import described, is_s3

_OUTPUT = "A Parquet file for all the stored feedback, or a folder that gets a file with what is new since its last."


def export(state: State, output: Annotated[Path, typer.Option("--output", "-o", help=_OUTPUT)]) -> None:
    """Write the feedback as a log that `train` reads, with late clicks merged in. The server can keep running."""
    from coldrank.live.export.bucket import export_to_s3
    from coldrank.live.export.files import export_events
    from coldrank.live.opening import open_store

    file, note, tally = (export_to_s3 if is_s3(output) else export_events)(open_store(state, create=False), output)
    if file is None:
        typer.echo(f"Nothing is new since the last export to {described(output)}")
        return
    typer.echo(f"Wrote {described(file)}: {tally.rows:,} rows, up to position {note.until:,} of the event log")
    waiting = "are in the file, but `train` leaves them out" if file == output else "are left to a later export"
    remarks = {
        "late clicks were merged into their impressions": tally.merged,
        "rows repeat an earlier impression, whose label has changed; `train` counts each once": tally.repeated,
        f"impressions that are still waiting for their clicks {waiting}": tally.waiting,
        "events of deleted users were left out": tally.of_deleted_users,
        "events of bots were left out": tally.of_bots,
    }
    for remark, count in remarks.items():
        if count:
            typer.echo(f"{count:,} {remark}")
    if note.after and note.start > note.after:
        typer.echo(
            f"warning: up to {note.start - note.after:,} events expired before they were exported. "
            "Export more often, or raise `learn --keep-hours` and `serve --max-unlearned`",
            err=True,
        )
