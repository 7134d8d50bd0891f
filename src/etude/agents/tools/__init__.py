"""What an agent may call: Python functions, MCP servers and the built-in tools."""
