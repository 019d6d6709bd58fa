"""`/docs`: the OpenAPI document as one page that loads nothing from anywhere else."""

import json
from html import escape
from typing import Any

_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>coldrank</title><link rel="icon" href="data:,">
<style>body{font:16px/1.5 system-ui;max-width:52rem;margin:2rem auto;padding:0 1rem}h2{margin:2rem 0 0}
textarea{width:100%;height:7rem}pre{white-space:pre-wrap;overflow-wrap:anywhere;background:#8882}</style>
<h1>coldrank</h1><p>The schemas are in <a href="openapi.json">openapi.json</a>.
<label>Token <input id="token" type="password" autocomplete="off"></label></p>OPERATIONS
<script>for (const form of document.forms) form.onsubmit = async (event) => {
  event.preventDefault();
  const reply = await fetch("." + form.path.value, {method: form.dataset.method, body: form.body?.value,
    headers: {"Content-Type": "application/json", Authorization: "Bearer " + document.getElementById("token").value}});
  form.querySelector("pre").textContent = reply.status + "\\n" + await reply.text();
};</script></html>"""


def page(document: dict[str, Any]) -> str:
    paths = document["paths"].items()
    return _PAGE.replace("OPERATIONS", "".join(_form(path, *entry) for path, each in paths for entry in each.items()))


def _form(path: str, method: str, operation: dict[str, Any]) -> str:
    body = operation.get("requestBody", {}).get("content", {}).get("application/json")
    keys = body["schema"]["properties"] if body else {}
    notes = [f"{key}: {schema['description']}" for key, schema in keys.items() if "description" in schema]
    notes += [f"{status}: {reply['description']}" for status, reply in operation["responses"].items() if status > "299"]
    example = (
        f'<textarea name="body" aria-label="Body">{escape(json.dumps(body["example"]))}</textarea>' if body else ""
    )
    return (
        f'<form data-method="{method.upper()}"><h2>{method.upper()} {escape(path)}</h2>{escape(operation["summary"])}'
        f"<ul>{''.join(f'<li>{escape(note)}' for note in notes)}</ul>{example}"
        f'<input name="path" aria-label="Path" value="{escape(path)}"> <button>Send</button><pre></pre></form>'
    )
