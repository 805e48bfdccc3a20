"""Look inside a prompt file."""

import json

from safetensors import safe_open


def header_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["softprompt"])
