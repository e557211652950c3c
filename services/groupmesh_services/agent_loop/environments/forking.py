"""Serves each connection from a fork of this process, with a new instance of one class.

So the class's imports are paid for once, and an instance that hangs, dies or seeds the global
random generator touches no other. This file imports only the standard library, since it may run
in another virtual environment.

A request is a line of JSON with a `method` and its `arguments`, and its answer a line with a
`result` or an `error`. The first line that is sent is the process's id.
"""

import asyncio
import inspect
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

READY = "ready"


def serve(address: str, prepare: Callable[[], Callable[[], Any]]) -> None:
    """`prepare` does the imports, and returns what makes an instance. The first line of standard
    output is READY, or else what went wrong."""
    with os.fdopen(os.dup(1), "w") as report:
        os.dup2(2, 1)  # What an environment prints goes to the log.
        try:
            make = prepare()
        except (Exception, SystemExit) as error:
            print(" ".join(_described(error).split()), file=report)
            return
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(address)
        listener.listen(4096)
        print(READY, file=report)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Only this process holds the pipe's other end, so its forks see when it has gone.
    gone, alive = os.pipe()
    while True:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                os.close(alive)
                _be_an_instance(connection, make, gone)


def _be_an_instance(connection: socket.socket, make: Callable[[], Any], gone: int) -> NoReturn:
    def end() -> None:
        sys.stdout.flush()
        os.killpg(os.getpid(), signal.SIGKILL)

    def end_with_the_host() -> None:
        os.read(gone, 1)
        end()

    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        threading.Thread(target=end_with_the_host, daemon=True).start()
        lines, instance, loop = connection.makefile("rw"), None, asyncio.new_event_loop()
        print(os.getpid(), file=lines, flush=True)
        for request in map(json.loads, lines):
            try:
                instance = make() if instance is None else instance
                result = getattr(instance, request["method"])(**request["arguments"])
                result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
                answer = json.dumps({"result": result})
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                answer = json.dumps({"error": _described(error)})
            print(answer, file=lines, flush=True)
    finally:
        end()
        os._exit(0)


def _described(error: BaseException) -> str:
    name = type(error).__name__
    return (str(error) if name == "UserError" else f"{name}: {error}")[:2000]
