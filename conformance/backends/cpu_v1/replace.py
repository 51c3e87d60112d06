"""Swapping a stand-in for the real thing."""


def replace(owner: object, **stand_ins: object) -> None:
    """Rebind attributes that exist, so that a name which a release has moved is an error."""
    for name, stand_in in stand_ins.items():
        if not hasattr(owner, name):
            raise AttributeError(f"the cpu backend replaces {name}, which {owner!r} lacks")
        setattr(owner, name, stand_in)
