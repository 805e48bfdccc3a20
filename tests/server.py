"""Run the server on a loopback port."""

import socket
import threading
from contextlib import contextmanager

from softprompt.serve import create_app, http_server


@contextmanager
def serving(model, send_buffer_bytes=None, **options):
    server = http_server.create_server(create_app(model, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if send_buffer_bytes:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer_bytes)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()
