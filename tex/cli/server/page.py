"""The OpenAPI page. Swagger UI comes from the internet, and takes the place of a plain reference if it arrives."""

from __future__ import annotations

import json
from html import escape
from typing import Any

from fastapi.openapi.docs import get_swagger_ui_html

_SLOT = '<div id="swagger-ui">'


def openapi_page(schema: dict[str, Any]) -> str:
    parts = [f'<h1>{escape(schema["info"]["title"])}</h1><p><a href="openapi.json">openapi.json</a></p>']
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            parts.append(f"<h2>{method.upper()} {escape(path)}</h2><p>{escape(operation['description'])}</p>")
            parts.append(_folded("Request and replies", operation))
    parts += ["<h2>Documents</h2>", *(_folded(*entry) for entry in schema["components"]["schemas"].items())]
    page = bytes(get_swagger_ui_html(openapi_url="openapi.json", title=schema["info"]["title"]).body).decode()
    return page.replace(_SLOT, _SLOT + "\n".join(parts))


def _folded(title: str, content: object) -> str:
    return f"<details><summary>{escape(title)}</summary><pre>{escape(json.dumps(content, indent=2))}</pre></details>"
