"""A server that ends when its GPU has failed for good, so that whatever runs it can start a new one."""

import logging
import socket
import threading
import time

import uvicorn

from coldrank.engines import driver
from coldrank.errors import DeviceLostError
from coldrank.http.draining import DrainingServer

log = logging.getLogger("coldrank")
_WATCH_SECONDS = 0.25


class GpuServer(DrainingServer):
    """`run` raises `DeviceLostError` once it has drained. Until then, /readyz and /score answer 503."""

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        threading.Thread(target=self._watch, name="coldrank-gpu-watch", daemon=True).start()
        super().run(sockets)
        driver.raise_if_lost()

    def _watch(self) -> None:
        """It does not wait for a request to fail, since the GPU of an idle server can fail too."""
        try:
            while not self.should_exit:
                time.sleep(_WATCH_SECONDS)
                driver.check()
        except DeviceLostError as error:
            log.error("Stopping, since %s", error)
            if self.config.workers > 1:  # or it would go on taking connections from the workers that can answer
                self.config.timeout_lame_duck = 0
            self.should_exit = True


def server_for(device: str) -> type[uvicorn.Server]:
    return GpuServer if device == "cuda" else DrainingServer
