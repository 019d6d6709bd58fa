"""Exporting the event log to S3, by way of a temporary folder."""

import tempfile
from pathlib import Path

from coldrank.events.exported import ExportNote
from coldrank.live.export.files import Export, export_events
from coldrank.live.store import Store
from coldrank.s3 import S3Path


def export_to_s3(store: Store, output: Path) -> Export:
    """As `export_events`, for a URL. One with a suffix is a file, and any other a folder."""
    target = S3Path.parse(output)
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, output.name if output.suffix and target.key else "events")
        if not local.suffix:
            _download_last_export(target, store, local)
        elif target.exists():
            target.download(local)  # so that a file which is no export is not replaced
        export = export_events(store, local)
        if export.file is None:
            return export
        file = output if export.file == local else output / export.file.name
        S3Path.parse(file).upload(export.file)
    return export._replace(file=file)


def _download_last_export(folder: S3Path, store: Store, local: Path) -> None:
    """The names that exports get sort by their time, and then by their position."""
    names = [entry.name for entry in folder.entries() if entry.name.endswith(".parquet")]
    for name in sorted(names, key=lambda name: (Path(name).name.rpartition("-")[0], len(name), name), reverse=True):
        (folder / name).download(file := local / "last.parquet")
        if (note := ExportNote.of(file)) and note.store == store.id:
            return
