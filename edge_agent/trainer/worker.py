"""The trainer worker's entry point. It exits when the daemon closes its standard input."""

import os
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from edge_agent.common.framing import open_reply_stream, read_message, write_message
from edge_agent.errors import UserError

_NICENESS = 5


def _read_requests(requests: queue.Queue[dict[str, Any]]) -> None:
    while received := read_message(sys.stdin.buffer.read):
        requests.put(received[0])
    os._exit(0)  # Every write is atomic, so exiting during a job loses nothing.


def _lower_process_priority() -> None:
    """Take about a quarter of a contended core, and be killed first when memory runs out."""
    os.nice(max(_NICENESS - os.nice(0), 0))
    # Where Linux divides the CPU between sessions first, this process has its own session.
    for name, value in (("autogroup", str(_NICENESS)), ("oom_score_adj", "1000")):
        with suppress(OSError):
            Path("/proc/self", name).write_text(value)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")


def main() -> None:
    """Read a `WorkerSetup`, then answer requests until standard input closes."""
    _lower_process_priority()
    replies = open_reply_stream()
    requests: queue.Queue[dict[str, Any]] = queue.Queue()
    threading.Thread(target=_read_requests, args=[requests], daemon=True).start()
    # Imported after the thread limits are set.
    from edge_agent.trainer.jobs import RequestHandler, open_stores
    from edge_agent.trainer.protocol import REQUEST_ADAPTER, WorkerSetup

    setup, handler = WorkerSetup.model_validate(requests.get()), None
    settings = setup.model.model_copy(update={"threads": 1})
    while True:
        request = REQUEST_ADAPTER.validate_python(requests.get())
        message: dict[str, Any]
        try:
            handler = handler or RequestHandler(open_stores(setup, settings), settings)
            message = {"reply": handler.handle_request(request).model_dump()}
        except ModuleNotFoundError as error:
            message = {"error": f"it needs {error.name}; run `pip install '.[train]'` in a clone"}
        except (UserError, OSError) as error:
            message = {"error": str(error)}
        write_message(replies, message)


if __name__ == "__main__":
    main()
