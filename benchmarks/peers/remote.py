"""Installs a peer and runs its jobs in a persistent worker process."""

import itertools
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from benchmarks.timing import Run, Runner
from convatlas.terminal import log_message

PEERS_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = PEERS_DIRECTORY.parent.parent
# Peer name -> (module, requirements file); None runs it in the current environment.
PEERS = {
    "Keras predict + NumPy": ("with_keras", None),
    "xplique": ("with_xplique", "tensorflow"),
    "tf-keras-vis": ("with_tf_keras_vis", "tensorflow"),
    "pytorch-grad-cam": ("with_grad_cam", "torch"),
    "zennit-crp": ("with_zennit_crp", "torch"),
    "PyTorch": ("with_pytorch", "torch"),
    "DINOv2": ("with_dinov2", "torch"),
    "cleanlab": ("with_cleanlab", "cleanlab"),
}
PYTHON_OVERRIDES = {"tensorflow": "python3.13"}  # xplique has no build for 3.14

peer_versions: dict[str, str] = {}


def _ensure_environment(requirements: str) -> Path:
    requirements_path, directory = (
        PEERS_DIRECTORY / f"{requirements}.txt",
        PEERS_DIRECTORY.parent / ".envs" / requirements,
    )
    python, installed_path = directory / "bin" / "python", directory / "installed.txt"
    if not installed_path.exists() or installed_path.read_text() != requirements_path.read_text():
        log_message(f"Installing {requirements_path.name} into {directory} (minutes, several GB).")
        base_python = PYTHON_OVERRIDES.get(requirements, sys.executable)
        subprocess.run([base_python, "-m", "venv", "--clear", directory], check=True)
        command = [str(python), "-m", "pip", "install", "--quiet", "-r", str(requirements_path)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        installed_path.write_text(requirements_path.read_text())
    return python


class Peer:
    def __init__(self, name: str) -> None:
        self.name, self._job_ids = name, itertools.count()
        self._error: str | None = None

    def __enter__(self) -> Self:
        module, requirements = PEERS[self.name]
        self._log, self._process = tempfile.TemporaryFile(), None
        try:
            python = _ensure_environment(requirements) if requirements else sys.executable
        except subprocess.CalledProcessError, FileNotFoundError:
            self._error = "could not be installed"
            return self
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.peers.worker", module],
            cwd=REPOSITORY_ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        if versions := self._send_request(None):
            peer_versions[self.name] = versions
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._log.close()

    def make_job(self, name: str, **arguments: Any) -> Runner:
        request = (next(self._job_ids), name, arguments)
        return lambda: self._send_request(request) or Run(error=self._error)

    def _send_request(self, request: object) -> Any:
        """Send `request`, if any, and return the next response, or None if the worker exited."""
        if self._error:
            return None
        assert self._process and self._process.stdin and self._process.stdout
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            if request:
                pickle.dump(request, self._process.stdin)
                self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        self._error = f"could not run (exit status {self._process.wait()})"
        self._log.seek(0)
        log_message(
            f"{self.name} {self._error}:\n{self._log.read()[-2000:].decode(errors='replace')}"
        )
        return None
