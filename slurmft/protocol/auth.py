"""Proof that both ends of a connection can read the run's secret, which itself is never sent."""

import hmac


def proof(secret: str, role: str, context: bytes) -> bytes:
    return hmac.digest(secret.encode(), role.encode() + b"\0" + context, "sha256")


def bearer(secret: str, epoch: int) -> dict[str, str]:
    """Headers for one controller. Whoever takes its port after it dies learns nothing of use."""
    return {"Authorization": "Bearer " + proof(secret, "client", str(epoch).encode()).hex()}
