"""A real MCP server: over HTTP if it is given a port, and else over stdio."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.types import EmbeddedResource, TextResourceContents

server = MCPServer("tides")


@server.tool()
def tide(port: str) -> str:
    """High water at a port."""
    if port == "crash":
        os._exit(1)
    if port == "nowhere":
        raise ValueError("no such port")
    return f"{port}: noon"


@server.tool()
def chart(png: str) -> list:
    """Sends a picture back."""
    caption = TextResourceContents(uri="tides://caption", text="The chart:")
    return [
        EmbeddedResource(type="resource", resource=caption),
        Image(data=bytes.fromhex(png), format="png"),
    ]


@server.tool()
def other() -> str:
    """Not offered."""
    return ""


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
