"""One model for each connector. A file in this folder needs no mention anywhere else."""

from importlib import import_module
from pkgutil import iter_modules

from conformance.check.transfers.base import Transfers
from conformance.observation.profile import Profile

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def transfers_of(profile: Profile) -> Transfers:
    return Transfers.KINDS.get(profile.connector, Transfers)(profile)
