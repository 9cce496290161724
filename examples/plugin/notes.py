"""A plugin that keeps notes: an MCP server on standard input and output, with no dependencies."""

import json
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# The home folder is the plugin's own, and lasts from one session to the next.
NOTES = Path.home() / "notes.txt"
TOOLS = [
    {
        "name": "add",
        "description": "Keep a note for later sessions.",
        "inputSchema": {
            "type": "object",
            "properties": {"text": {"type": "string"}},
            "required": ["text"],
        },
    },
    {
        "name": "list",
        "description": "Show every note.",
        "inputSchema": {"type": "object"},
    },
]


def call(tool: str, arguments: Json) -> Json:
    with NOTES.open("a+", encoding="utf-8") as notes:
        match tool, arguments:
            case "add", {"text": str(text)}:
                print(text, file=notes)
                return result("Noted.")
            case "list", _:
                notes.seek(0)
                return result(notes.read() or "There are no notes.")
    return result("`add` needs a `text`.") | {"isError": True}


def result(text: str) -> Json:
    return {"content": [{"type": "text", "text": text}]}


def answer(method: str, params: Json) -> Json:
    match method:
        case "initialize":
            return {
                "result": {
                    "protocolVersion": "2025-11-25",
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "notes", "version": "1.0.0"},
                }
            }
        case "tools/list":
            return {"result": {"tools": TOOLS}}
        case "tools/call":
            return {"result": call(params["name"], params.get("arguments", {}))}
        case "ping":
            return {"result": {}}
    return {"error": {"code": -32601, "message": f"there is no method {method}"}}


for line in sys.stdin:
    message = json.loads(line)
    # One without an id is a notification, and gets no answer.
    if "id" in message:
        reply = answer(message["method"], message.get("params", {}))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"]} | reply), flush=True)
