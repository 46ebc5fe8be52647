"""Prints the slices and arrows of a Perfetto trace as JSON, read with Perfetto's own schema."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent


def parse(data: bytes) -> Trace:
    """Refuses a field that the schema does not know, which is what a wrong tag looks like."""
    trace = Trace.FromString(data)
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert Trace.FromString(trace.SerializeToString()).ByteSize() == size, "unknown fields"
    return trace


def read(trace: Trace) -> dict[str, list[dict[str, Any]]]:
    threads: dict[int, str] = {}
    texts: dict[int, str] = {}
    for packet in trace.packet:
        track = packet.track_descriptor
        if track.HasField("thread"):
            threads[track.uuid] = track.thread.thread_name
        elif track.parent_uuid:
            threads[track.uuid] = threads[track.parent_uuid]
        for text in packet.interned_data.debug_annotation_string_values:
            texts[text.iid] = text.str.decode()

    slices: list[dict[str, Any]] = []
    arrows: list[dict[str, Any]] = []
    open_slices: dict[int, list[dict[str, Any]]] = defaultdict(list)
    wakers: dict[int, str] = {}
    events = [packet for packet in trace.packet if packet.HasField("track_event")]
    for packet in sorted(events, key=lambda packet: packet.timestamp):
        event = packet.track_event
        thread, enclosing = threads[event.track_uuid], open_slices[event.track_uuid]
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            stacks = [a.string_value_iid for a in event.debug_annotations if a.name == "stack"]
            begun = {
                "thread": thread,
                "category": event.categories[0],
                "name": event.name,
                "start_ns": packet.timestamp,
                "stack": texts[stacks[0]].split("\n") if stacks else [],
                }
            enclosing.append(begun)
        elif event.type == TrackEvent.TYPE_SLICE_END:
            slices.append(enclosing.pop() | {"end_ns": packet.timestamp})
        wakers.update(dict.fromkeys(event.flow_ids, thread))
        for flow in event.terminating_flow_ids:
            arrows.append({"waker": wakers.pop(flow), "woken": thread, "at_ns": packet.timestamp})
    assert not wakers and not any(open_slices.values()), "something does not end"
    return {"slices": slices, "arrows": arrows}


if __name__ == "__main__":
    json.dump(read(parse(Path(sys.argv[1]).read_bytes())), sys.stdout)
