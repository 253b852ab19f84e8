"""The one thread that answers for a rank, whatever its script is doing.

It runs an event loop. Other ranks connect to it and name a service, such as the votes of
`ballots.py` or the pulls of `pulls.py`, and the watchdog's looks run on it too. A connection must
open with this rank's secret, which only the job's ranks were told, and the server proves itself
with a second one. It reads only lines of JSON, and unpickles nothing.
"""

import asyncio
import contextlib
import hmac
import json
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, NamedTuple

import torch

from zeropp import log
from zeropp.comm.interfaces import gloo_address

Service = Callable[..., Awaitable[None]]  # given a reader, a writer and the greeting's arguments

_SECRET_BYTES = 32
_LONGEST_LINE = 1 << 26
_GREETING_SECONDS = 60
_CLOSING_SECONDS = 1.0


class _Contact(NamedTuple):
    host: str
    port: int
    secret: bytes
    proof: bytes


def as_line(*items: Any) -> bytes:
    return json.dumps(items).encode() + b"\n"


def hang_up(writer: asyncio.StreamWriter) -> None:
    """Close a connection so that the peer notices, even if a forked child has inherited it."""
    with contextlib.suppress(OSError):
        writer.write_eof()
    writer.close()


@contextlib.contextmanager
def until_connection_ends() -> Iterator[None]:
    """Leave the block if the peer goes away, or sends something that makes no sense."""
    try:
        yield
    except (OSError, EOFError, asyncio.TimeoutError):
        pass
    except Exception as error:
        log.logger.error(
            f"This rank could not handle a message from another rank of the job ({error!r:.200}), "
            "and has closed that connection. Check that all nodes have the same release of zeropp."
        )


def _check(given: bytes, proof: bytes) -> None:
    if not hmac.compare_digest(given, proof):
        raise ConnectionError("Another program has that rank's port.")


class Server:
    def __init__(self, device: torch.device, all_gather: Callable[[Any], list[Any]]) -> None:
        """Listen on gloo's interface, and learn where the other ranks do. Collective."""
        host = gloo_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._secret, self._proof = (secrets.token_bytes(_SECRET_BYTES) for _ in range(2))
        own = _Contact(host, self._listener.getsockname()[1], self._secret, self._proof)
        self._contacts: list[_Contact] = all_gather(own)
        self.services: dict[str, Service] = {}
        self.loop = asyncio.SelectorEventLoop()  # whatever policy the script has set
        self._tasks: set[asyncio.Future[Any]] = set()
        self._stopped = asyncio.Event()
        self._thread = threading.Thread(
            target=self._run, args=[device], name="zeropp-server", daemon=True
        )

    def start(self) -> None:
        """Begin to answer, now that the services are known."""
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def soon(self, call: Callable[..., object], *arguments: Any) -> None:
        """From any thread: make `call` on the server's, unless that has stopped."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(call, *arguments)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """On the server's thread: run `work` until it ends or the server stops."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        """Stop answering. To the other ranks, that is as if this one had died."""
        self.soon(self._stopped.set)
        if not self.is_this_thread:
            self._thread.join(_CLOSING_SECONDS)

    # Reaching another rank's server

    def dial(self, rank: int, service: str, seconds: float) -> socket.socket:
        """Open a blocking connection to a service of `rank`. Raises OSError."""
        host, port, secret, proof = self._contacts[rank]
        with contextlib.ExitStack() as unless_proved:
            connection = unless_proved.enter_context(
                socket.create_connection((host, port), seconds)
            )
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(secret + as_line(service))
            with connection.makefile("rb") as reader:
                _check(reader.read(_SECRET_BYTES), proof)
            unless_proved.pop_all()
        return connection

    async def open(
        self, rank: int, service: str, *arguments: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """On the server's thread: open a connection to a service of `rank`."""
        host, port, secret, proof = self._contacts[rank]
        reader, writer = await asyncio.open_connection(host, port, limit=_LONGEST_LINE)
        writer.write(secret + as_line(service, *arguments))
        _check(await reader.readexactly(_SECRET_BYTES), proof)
        return reader, writer

    # On the server's thread

    def _run(self, device: torch.device) -> None:
        if device.type == "cuda":  # or this thread's calls would take memory on the first card
            torch.cuda.set_device(device)
        torch.set_grad_enabled(False)
        with contextlib.closing(self.loop):
            self.loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        listening = await asyncio.start_server(
            lambda reader, writer: self.spawn(self._answer(reader, writer)),
            sock=self._listener,
            limit=_LONGEST_LINE,
            backlog=socket.SOMAXCONN,
        )
        await self._stopped.wait()
        listening.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), until_connection_ends():
            secret = await asyncio.wait_for(reader.readexactly(_SECRET_BYTES), _GREETING_SECONDS)
            if hmac.compare_digest(secret, self._secret):
                # asyncio does this only for listeners that it has made itself.
                connection = writer.get_extra_info("socket")
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                writer.write(self._proof)
                service, *arguments = json.loads(await reader.readuntil())
                await self.services[service](reader, writer, *arguments)
