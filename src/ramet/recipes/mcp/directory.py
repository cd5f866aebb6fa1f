"""An MCP server with an office's directory. Nothing in it is particular to Ramet."""

import zlib

from mcp.server import MCPServer


def find_room(person: str) -> int:
    """Look up a person's room."""
    return 100 + zlib.crc32(person.encode()) % 900


def find_phone(person: str) -> int:
    """Look up a person's phone number."""
    return 1000 + zlib.crc32(person.encode()) % 9000


if __name__ == "__main__":
    server = MCPServer("directory", log_level="WARNING")
    server.add_tool(find_room)
    server.add_tool(find_phone)
    server.run()
