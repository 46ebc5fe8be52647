"""An HTTP server on one event loop. It answers /ping at once, and /poll after half a minute.

event_loop.py sleep SECONDS   any other request takes that long
event_loop.py relay PORT      any other request is passed on to a back end
"""

import asyncio
import contextlib
import resource
import sys

END = b"\r\n\r\n"
MODE, ARGUMENT = sys.argv[1:]
spare_links: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []


async def fetch_price(request: bytes) -> None:
    if spare_links:
        reader, writer = spare_links.pop()
    else:
        reader, writer = await asyncio.open_connection("127.0.0.1", int(ARGUMENT))
    writer.write(request)
    await reader.readuntil(END)
    spare_links.append((reader, writer))


async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
        while request := await reader.readuntil(END):
            path = request.split()[1]
            if path == b"/poll":
                await asyncio.sleep(30)
            elif path != b"/ping":
                await (fetch_price(request) if MODE == "relay" else asyncio.sleep(float(ARGUMENT)))
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0" + END)


async def main() -> None:
    server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=512)
    print(f"port {server.sockets[0].getsockname()[1]}\nready", flush=True)
    await server.serve_forever()


_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
asyncio.run(main())
