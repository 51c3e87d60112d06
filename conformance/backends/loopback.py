"""Torch's rendezvous store listens on every interface, whichever host it is given."""

import socket
from importlib import import_module
from typing import Any

from torch.distributed import TCPStore

from conformance.backends.patching import replace


def keep_stores_to_their_host() -> None:
    """Data-parallel ranks find one another through such stores."""
    for module in ("torch.distributed.rendezvous", "vllm.distributed.utils"):
        replace(import_module(module), TCPStore=_on_its_host)


def _on_its_host(host_name: str, port: int, **options: Any) -> TCPStore:
    if options.get("is_master") and "master_listen_fd" not in options:
        listener = socket.create_server((host_name, port))
        port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
    return TCPStore(host_name, port, **options)
