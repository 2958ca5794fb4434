"""The ways of running a call. Each is a module with the members of `Backend`.

The name is singular because Dynamo refuses to trace any file whose path holds "triton/backends".
"""

from typing import Protocol

from ..call import Call, Result, Signature


class Backend(Protocol):
    NAME: str

    def obstacle(self, signature: Signature) -> str | None:
        """Why it cannot run such a call, or None if it can."""

    def run(self, call: Call) -> Result: ...
