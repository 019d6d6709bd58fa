"""`coldrank events`."""

from typing import Annotated

import typer

from coldrank.environment import PREFIX

events = typer.Typer(help="Move feedback into and out of the live state.", no_args_is_help=True)
State = Annotated[str, typer.Option(envvar=f"{PREFIX}STATE", help="The server's --state: a folder or a redis:// URL.")]
