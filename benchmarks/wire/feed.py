"""The vendor's end of the socket."""

import json
import socket
import ssl
import subprocess
import time
from pathlib import Path

import numpy as np
from websockets.frames import Frame, Opcode
from websockets.server import ServerProtocol

from benchmarks.wire import PATIENCE_S, SPINS, Failure
from benchmarks.wire.tape import Tape

_BLAST_BYTES = 1 << 20


def certificate_in(folder: Path) -> Path:
    """A self-signed one for loopback, with key.pem beside it."""
    if not (folder / "cert.pem").exists():
        folder.mkdir(parents=True, exist_ok=True)
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=benchmark"
        )
        command = [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


class Feed:
    """Until `greet`, a subject that has connected waits for an answer, and takes no processor time."""

    def __init__(self, certificate: Path | None) -> None:
        self._certificate = certificate
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{'wss' if certificate else 'ws'}://127.0.0.1:{self.listener.getsockname()[1]}/stocks"
        self._socket: socket.socket | None = None
        self._protocol = ServerProtocol()

    def greet(self) -> None:
        self._socket = self.listener.accept()[0]
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(PATIENCE_S)
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._certificate, self._certificate.with_name("key.pem"))
            self._socket = context.wrap_socket(self._socket, server_side=True)
        self._protocol.send_response(self._protocol.accept(self._hear()))
        self._say("connected", "connected")
        self._hear()
        self._say("auth_success", "authenticated")
        topics = json.loads(self._hear().data)["params"].split(",")
        self._say("success", *(f"subscribed to: {topic}" for topic in topics))
        # Python's own time-out would cost a poll before each frame.
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, np.array([PATIENCE_S, 0]).tobytes())

    def pace(self, tape: Tape, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Send each frame by itself. Gives when each was due, and when its sending began."""
        wire, starts = memoryview(tape.wire), tape.starts[first:].data
        send, now = self._socket.sendall, time.perf_counter_ns
        due_ns = (np.arange(stop - first) * 1e9 / tape.frames_per_s).astype(np.int64)
        sent_ns = due_ns.copy()
        due_ns += now() + 1_000_000
        dues, sents = due_ns.data, sent_ns.data
        for number, due in enumerate(dues):
            frame = wire[starts[number] : starts[number + 1]]
            while (time_ns := now()) < due:
                if not SPINS:
                    time.sleep((due - time_ns) / 1e9)
                    due = dues[number] = now()  # oversleeping is not the subject's fault
            send(frame)
            sents[number] = time_ns
        return due_ns, sent_ns

    def blast(self, tape: Tape, first: int, stop: int) -> int:
        """Gives when it began."""
        wire, start_ns = memoryview(tape.wire)[tape.starts[first] : tape.starts[stop]], time.perf_counter_ns()
        for offset in range(0, len(wire), _BLAST_BYTES):
            self._socket.sendall(wire[offset : offset + _BLAST_BYTES])
        return start_ns

    def close(self) -> None:
        self.listener.close()
        if self._socket:
            self._socket.close()

    def _hear(self):
        """The request, and after that the next text."""
        while True:
            for event in self._protocol.events_received():
                if not isinstance(event, Frame) or event.opcode is Opcode.TEXT:
                    return event
            if not (data := self._socket.recv(1 << 16)):
                raise Failure("it hung up")
            self._protocol.receive_data(data)

    def _say(self, status: str, *messages: str) -> None:
        events = [{"ev": "status", "status": status, "message": message} for message in messages]
        self._protocol.send_text(json.dumps(events).encode())
        self._socket.sendall(b"".join(self._protocol.data_to_send()))
