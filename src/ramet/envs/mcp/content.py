"""A tool's result as the text that the model reads. What is not text is named, and left out."""

import json

from mcp import types


def text_of(result: types.CallToolResult) -> str:
    """A server should repeat its structured content as text, so that is shown only if there is none."""
    parts = list(map(_part, result.content))
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts)


def _part(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return str(text)
        case types.ResourceLink(uri=uri):
            return f"[resource at {uri}]"
        case types.EmbeddedResource(resource=resource):
            return f"[binary resource {resource.uri}, not shown]"
    return f"[{block.type} of type {block.mime_type}, not shown]"
