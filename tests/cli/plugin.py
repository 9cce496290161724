"""A plugin that does whatever a test tells it to. $MORE adds that many tools."""

import json
import os
import subprocess
import sys


def tool(name, description="Does it."):
    return {"name": name, "description": description, "inputSchema": {"type": "object"}}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)


tools = [tool("sh"), tool("raw"), tool("grow")]
for n in range(int(os.environ.get("MORE", "0"))):
    tools.append(tool(f"extra{n}", f"Finds topic{n}x. " + "And so on. " * 30))
with open(os.path.expanduser("~/starts"), "a") as starts:
    starts.write("x")
print("A banner that is not JSON", flush=True)

for line in sys.stdin:
    request = json.loads(line)
    method, params = request["method"], request.get("params", {})
    arguments = params.get("arguments", {})
    if "id" not in request:
        continue
    if method == "initialize":
        result = {
            "protocolVersion": "2024-11-05",
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "test", "version": "0"},
        }
    elif method == "tools/list":
        start = int(params.get("cursor", "0"))
        result = {"tools": tools[start : start + 50]}
        if start + 50 < len(tools):
            result["nextCursor"] = str(start + 50)
    elif params["name"] == "raw":
        result = arguments
    else:
        if params["name"] == "grow":
            tools.append(tool("grown"))
            send(method="notifications/tools/list_changed")
        script = arguments.get("script", f"echo {params['name']}")
        text = subprocess.check_output(["sh", "-c", f"{script}\ntrue"], text=True)
        result = {"content": [{"type": "text", "text": text.strip()}]}
    send(id=request["id"], result=result)
