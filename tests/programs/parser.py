"""Parses one JSON document as many times as its argument says."""

import json
import sys

DOCUMENT = json.dumps(
    [{"id": n, "name": f"user{n}", "tags": [f"a{n}", f"b{n}"]} for n in range(2000)]
)

print("ready", flush=True)
sys.stdin.readline()
for _ in range(int(sys.argv[1])):
    json.loads(DOCUMENT)
print("done", flush=True)
sys.stdin.read()
