"""HTTP clients of a port on loopback, which measure their requests between two lines on stdin."""

import argparse
import asyncio
import random
import resource
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("--active", type=int, default=0, help="connections that keep asking")
parser.add_argument("--pause", type=float, default=0, help="mean seconds between their requests")
parser.add_argument("--idle", type=int, default=0, help="connections that ask only once")
parser.add_argument("--polls", type=int, default=0, help="connections that keep asking for /poll")
options = parser.parse_args()

Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]
asked_at_ns: dict[Link, int] = {}
answered: list[tuple[int, int]] = []


async def connect() -> Link:
    return await asyncio.open_connection("127.0.0.1", options.port)


async def ask(link: Link, path: str) -> None:
    asked_at_ns[link] = time.monotonic_ns()
    link[1].write(f"GET {path} HTTP/1.1\r\nHost: shop\r\n\r\n".encode())
    assert (await link[0].readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
    answered.append((asked_at_ns.pop(link), time.monotonic_ns()))


async def keep_asking(link: Link, path: str) -> None:
    while True:
        await asyncio.sleep(random.uniform(0, 2 * options.pause))
        await ask(link, path)


async def measure() -> None:
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    start = time.monotonic_ns()
    await asyncio.to_thread(sys.stdin.readline)
    end = time.monotonic_ns()
    spans = [span for span in answered if span[1] > start]
    latencies = [until - since for since, until in spans]
    spans += [(since, end) for since in asked_at_ns.values()]
    in_flight = sum(until - max(since, start) for since, until in spans) / (end - start)
    print("answers", len(latencies))
    print("latency_ns", sum(latencies) // max(len(latencies), 1))
    print("in_flight_thousandths", round(1000 * in_flight))
    print(f"waiting {len(asked_at_ns)}\ndone", flush=True)


async def main() -> None:
    idle = []
    for _ in range(options.idle):
        idle.append(await connect())
        await ask(idle[-1], "/ping")
    paths = ["/"] * options.active + ["/poll"] * options.polls
    links = [(await connect(), path) for path in paths]
    await asyncio.gather(measure(), *(keep_asking(*link) for link in links), asyncio.Future[None]())


_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
asyncio.run(main())
