"""One thread blocks in C without dropping the GIL, and three others stall behind it.

The argument is the number of seconds. `fixture.h` describes the protocol.
"""

import ctypes
import sys
import threading
import time

# Calls through a PyDLL keep the GIL.
LIBC = ctypes.PyDLL("libc.so.6")
PAUSE_S = 0.001
delays_s: list[float] = []


def save_settings(end: float) -> None:
    while time.monotonic() < end:
        LIBC.usleep(300_000)
        time.sleep(0.02)


def serve(end: float) -> None:
    while (start := time.monotonic()) < end:
        time.sleep(PAUSE_S)
        delays_s.append(time.monotonic() - start - PAUSE_S)


def main() -> None:
    print("ready", flush=True)
    sys.stdin.readline()
    end = time.monotonic() + float(sys.argv[1])
    jobs = (save_settings, serve, serve, serve)
    threads = [threading.Thread(target=job, args=(end,)) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(f"wait_ns {int(sum(delays_s) * 1e9)}\ndone", flush=True)
    sys.stdin.read()


main()
