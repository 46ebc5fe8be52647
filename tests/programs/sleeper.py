"""Allocates and sleeps in turn, until it is killed."""

import time


def main() -> None:
    print("ready", flush=True)
    while True:
        # Python takes blocks of this size straight from malloc.
        blocks: list[bytes] = [bytes(2000) for _ in range(10)]
        time.sleep(len(blocks) / 100)


main()
