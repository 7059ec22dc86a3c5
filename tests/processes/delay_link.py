"""Join two TUN devices, holding each packet for some milliseconds: delay_link.py A B MS."""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def main(first, second, ms):
    ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
    for end, name in zip(ends, (first, second)):
        fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITHOUT_HEADER))
    print("ready", flush=True)
    held = deque()
    while True:
        timeout = max(held[0][0] - time.monotonic(), 0) if held else None
        for end in select.select(ends, [], [], timeout)[0]:
            other = ends[1 - ends.index(end)]
            held.append((time.monotonic() + float(ms) / 1000, other, os.read(end, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # the other end is not up yet
                os.write(*held.popleft()[1:])


if __name__ == "__main__":
    main(*sys.argv[1:])
