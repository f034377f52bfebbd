"""Appends the proxy's chat requests to a file that `sio.logs.read_log` reads. No header or key goes in it."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock

from sio.live.planning import parse_body
from sio.logs import UnusableRequest, to_chat_body
from sio.support.files import writing
from sio.support.progress import log

_OWNER_ONLY = 0o600


class RequestLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = Lock()
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")  # a path that cannot be written is refused before any request is served

    def add(self, request: bytes, response: bytes = b"") -> None:
        """Logs a request, with its completion if that is one JSON object. A failure costs no answer."""
        try:
            entry = {
                "timestamp": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "request": to_chat_body(parse_body(request) or {}),
            }
        except UnusableRequest:
            return
        completion = parse_body(response)
        if completion and "choices" in completion:  # an error may quote the caller's key
            entry["response"] = completion
        try:
            self._append(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            log.warning("Requests are missing from %s: %s.", self._path, error.strerror)

    def _append(self, line: bytes) -> None:
        """The file is opened anew each time, so it can be rotated by renaming it."""
        with self._lock:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, _OWNER_ONLY)
            with os.fdopen(descriptor, "ab") as file:
                file.write(line)
