# SPDX-License-Identifier: GPL-2.0
"""A model of how PyTorch's observer writes: its layout, its counters and its buffer."""

import contextlib
import copy
import json

from trace_files import node, tensor

HEADER = '{\n  "schema": "1.1.1-chakra.0.0.4", "pid": 9, "time": "", "start_ts": 1,\n  "nodes": ['
FOOTER = '\n  ],\n  "finish_ts": 2\n}'
ROOT, THREAD = (f"[pytorch|profiler|execution_trace|{each}]" for each in ("process", "thread"))
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


class Process:
    """@writes has what it gave to write(), and @nodes all that it has finished."""

    def __init__(self):
        self.last_id, self.last_rf_id = 1, 100
        self.ids, self.stacks = {}, {}
        self.buffer, self.writes, self.nodes = HEADER, [], []

    def fork(self):
        child = copy.deepcopy(self)
        child.writes = []
        return child

    def flush(self):
        self.writes.append(self.buffer)
        self.buffer = ""

    def new_id(self):
        self.last_id += 1
        return self.last_id

    def tensors(self, addresses):
        for address in addresses:
            if address not in self.ids:
                self.ids[address] = self.new_id()
        found = [tensor(self.ids[address]) for address in addresses]
        for value, *_ in found:
            value[0] = value[1]
        return found

    def write(self, each, rf_id, thread, comma=","):
        each["attrs"][:0] = [{"name": "rf_id", "value": rf_id}, {"name": "tid", "value": thread}]
        self.nodes.append(each)
        lines = [f'"id": {each["id"]}, "name": "{each["name"]}", "ctrl_deps": {each["ctrl_deps"]}']
        lines += [f'"{key}": {json.dumps(each[key])}' for key in ("inputs", "outputs", "attrs")]
        self.buffer += "\n    {\n      " + ",\n      ".join(lines) + "\n    }"
        if len(self.buffer) > 2500:
            self.flush()
        self.buffer += comma

    @contextlib.contextmanager
    def call(self, name, inputs=(), outputs=(), thread=1):
        if thread not in self.stacks:
            self.stacks[thread] = [self.new_id()]
            self.write(node(self.last_id, name=THREAD, schema=""), 0, thread)
        self.last_rf_id += 1
        number, rf_id, stack = self.new_id(), self.last_rf_id, self.stacks[thread]
        inputs = self.tensors(inputs)
        stack.append(number)
        yield
        stack.pop()
        self.write(node(number, inputs, self.tensors(outputs), stack[-1], name), rf_id, thread)

    def run(self, name, rng, count, thread=1, depth=2):
        """Random trees of operators."""
        for _ in range(count):
            sides = ([rng.randrange(24) for _ in range(rng.randrange(3))] for _ in range(2))
            with self.call(name, *sides, thread):
                self.run(name, rng, depth and rng.randrange(3), thread, depth - 1)

    def finish(self):
        self.write(node(1, name=ROOT, schema=""), 0, 0, FOOTER)
        self.flush()

    def take(self, count=None):
        """The text of its next writes."""
        taken = self.writes[:count]
        del self.writes[: len(taken)]
        return "".join(taken)
