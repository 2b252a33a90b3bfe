"""A TCP connection to a feed's server, through the proxy that the environment names, if any."""

import asyncio

from websockets.asyncio.client import connect_http_proxy, connect_socks_proxy
from websockets.exceptions import InvalidProxy
from websockets.http11 import USER_AGENT
from websockets.proxy import get_proxy, parse_proxy
from websockets.uri import WebSocketURI

from warptape.kernels.errors import WarptapeError


class UnusableProxy(WarptapeError):
    """Trying again cannot help. The message leaves out the proxy's address, which may hold a password."""


async def connect(uri: WebSocketURI) -> asyncio.Transport:
    loop = asyncio.get_running_loop()
    if not (address := get_proxy(uri)):
        return (await loop.create_connection(asyncio.Protocol, uri.host, uri.port))[0]
    try:
        proxy = parse_proxy(address)
    except (InvalidProxy, ValueError) as error:
        reason = error.msg if isinstance(error, InvalidProxy) else "its host or port is malformed"
        raise UnusableProxy(f"the proxy in the environment cannot be used: {reason}") from None
    if not proxy.scheme.startswith("socks"):
        return await connect_http_proxy(proxy, uri, user_agent_header=USER_AGENT, ssl=proxy.scheme == "https")
    try:
        tunnel = await connect_socks_proxy(proxy, uri)
    except ImportError:
        raise UnusableProxy("a SOCKS proxy needs the package python-socks[asyncio]") from None
    return (await loop.create_connection(asyncio.Protocol, sock=tunnel))[0]
