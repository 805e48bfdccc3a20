"""Run the server on a loopback port."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from softprompt.serve import create_app


@contextmanager
def serving(model, **options):
    server = uvicorn.Server(
        uvicorn.Config(create_app(model, **options), log_config=None, ws="none")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
