"""Worker in a peer's environment: reads pickled jobs on stdin and writes a `Run` for each."""

import importlib
import os
import pickle
import sys
from importlib.metadata import version

from benchmarks.timing import Run, Runner, make_runner


def format_versions(*packages: str) -> str:
    return ", ".join(f"{name} {version(name)}" for name in packages)


def serve_jobs(module_name: str) -> None:
    # Redirect stdout to stderr, so that a peer's prints cannot corrupt the pickle stream.
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    module = importlib.import_module(f"benchmarks.peers.{module_name}")
    runners: dict[int, Runner] = {}

    def send_response(value: object) -> None:
        pickle.dump(value, responses)
        responses.flush()

    send_response(format_versions(*module.PACKAGES))
    while sys.stdin.buffer.peek(1):
        job_id, job, arguments = pickle.load(sys.stdin.buffer)
        try:
            if job_id not in runners:
                runners[job_id] = make_runner(getattr(module, job)(**arguments))
            send_response(runners[job_id]())
        except Exception as error:  # a peer may raise anything
            reason = " ".join(str(error).split())[:200]
            send_response(Run(error=f"failed ({type(error).__name__}: {reason})"))


if __name__ == "__main__":
    serve_jobs(sys.argv[1])
