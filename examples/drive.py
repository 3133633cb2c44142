#!/usr/bin/env python3
"""Drives a session over a pipe: drive.py VARIABLE COMMAND... prints each value that VARIABLE takes."""

import json
import subprocess
import sys
from typing import Any

variable, *command = sys.argv[1:]
session = subprocess.Popen(
    ["tripline", "session", "--json", "-o", "-", "--", *command],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    text=True,
)


def ask(line: str) -> dict[str, Any]:
    """Sends one command, and returns the last record of each type in its answer."""
    assert session.stdin and session.stdout
    print(line, file=session.stdin, flush=True)
    records: dict[str, Any] = {}
    for text in session.stdout:
        # The watched program writes to the same pipe, so not every line is a record.
        if text.startswith('{"type"'):
            record = json.loads(text)
            records[record["type"]] = record
            if record["type"] == "done":
                break
    if "error" in records:
        sys.exit(records["error"]["message"])
    return records


ask(f"watch {variable}")
while hit := ask("continue").get("hit"):
    print(f"{hit['stack'][0]['function']} set {variable} to {ask('print new')['value']['value']}")
session.communicate("exit\n")
