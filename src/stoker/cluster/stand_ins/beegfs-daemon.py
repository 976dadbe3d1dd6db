"""Plays a daemon of the stand-in beeond. It holds its port, and closes its output once it has started or failed."""

import os
import signal
import socket
import sys
from pathlib import Path

given = dict(word.split("=", 1) for word in sys.argv[1:])
log, pid_file = Path(given["logStdFile"]), Path(given["pidFile"])
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
log.write_text("(3) Main [App] >> Starting\n")
try:
    listener = socket.create_server((given["host"], int(given["port"])))
except (OSError, OverflowError) as error:
    log.write_text(f"(1) Main [App] >> Unable to bind to port {given['port']}: {error}\n")
    sys.exit(1)
try:
    pid_file.write_text(str(os.getpid()))
    os.close(1)
    signal.pause()
finally:
    pid_file.unlink(missing_ok=True)
