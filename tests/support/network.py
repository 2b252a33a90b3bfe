"""What may stand between the service and a feed, on loopback: TLS and an HTTP proxy."""

import asyncio
import os
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress

import pytest


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The folder of a certificate for 127.0.0.1 alone, which has signed itself."""
    folder = tmp_path_factory.mktemp("certificate")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
        " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def tls(certificate, no_proxies, monkeypatch):
    """A server's context, which clients trust."""
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate / "certificate.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate / "certificate.pem", certificate / "key.pem")
    return context


@asynccontextmanager
async def http_proxy(tls=None, answer=b"200 OK"):
    """Give a proxy's HOST:PORT, and the requests made to it. It only ever connects to loopback."""
    requests = []

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def handle(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 %b\r\n\r\n" % answer)
        if not answer.startswith(b"200"):
            return writer.close()
        port = int(requests[-1].split()[1].rpartition(":")[2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", requests
