"""Short content hashes."""

import hashlib
import json
from typing import Any


def compute_digest(value: Any) -> str:
    """The digest of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
