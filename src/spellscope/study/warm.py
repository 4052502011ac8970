"""Jobs on one CPU machine are forked from a process that has imported torch and transformers.

That saves each three seconds. The process that Snakemake starts stands in for the job: it has its
exit status, and killing it kills the job. CUDA does not survive a fork, so GPU jobs start cold.
"""

import atexit
import gc
import json
import os
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing import connection, get_context
from pathlib import Path
from runpy import run_path

COLD = "SPELLSCOPE_COLD_START"
SERVER = "SPELLSCOPE_WARM_SERVER"
_PRELOADED = [
    "pyarrow.parquet",
    "spellscope.scope",
    "spellscope.study.loaded",
    "spellscope.study.probing",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]
# No pool of threads may exist before a fork. A job sets torch's threads for itself.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


def start() -> None:
    """Serve the jobs of this process for as long as it lives."""
    if sys.platform != "linux" or os.getenv(COLD) or os.getenv(SERVER):
        return
    folder = tempfile.TemporaryDirectory()  # only its owner can reach the socket
    address = str(Path(folder.name, "socket"))
    # A path can be too long for a socket. Jobs then start cold.
    with suppress(OSError), socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=os.environ | _ONE_THREAD,
        )
        for last_first in (folder.cleanup, server.communicate, server.kill):
            atexit.register(last_first)
        os.environ[SERVER] = json.dumps([sys.prefix, address])


def hand_over() -> None:
    """In a script that Snakemake started: have the server run it, and exit. Or else return."""
    prefix, address = json.loads(os.environ.pop(SERVER, "[null, null]"))
    # A conda environment has other packages than the server.
    if not hasattr(sys.modules["__main__"], "snakemake") or prefix != sys.prefix:
        return
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(address)
            socket.send_fds(server, [b" "], [1, 2])
            request = [sys.argv[0], str(Path.cwd()), dict(os.environ)]
            server.sendall(json.dumps(request).encode() + b"\n")
            if not server.recv(1):
                return
        except OSError:  # it is gone, and has not begun the job
            return
        status = server.recv(1)
    os._exit(status[0] if status else 1)


def _run(script: str) -> None:
    import_module("torch").set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    run_path(script, run_name="__main__")


class _Job(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        self.server.socket.close()  # type: ignore[attr-defined]
        for own, given in enumerate(socket.recv_fds(self.connection, 1, 2)[1], 1):
            os.dup2(given, own)
        script, folder, environment = json.loads(self.rfile.readline())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        self.wfile.write(b" ")
        job = get_context("fork").Process(target=_run, args=(script,))
        job.start()
        try:
            if job.sentinel in connection.wait([job.sentinel, self.connection]):
                job.join()
        finally:  # also on Ctrl-C
            job.kill()
        job.join()
        with suppress(OSError):
            self.wfile.write(bytes([(job.exitcode or 0) % 256]))


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children = 4096


def _serve(listener: int) -> None:
    def leave_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    for name in ("spellscope.study.script", *_PRELOADED):
        import_module(name)
    gc.freeze()
    server = _Server("", _Job, bind_and_activate=False)
    server.socket = socket.socket(fileno=listener)
    server.serve_forever()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
