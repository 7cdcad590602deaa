"""Recognises the objects of a library without importing it."""


def class_names(instance: object) -> set[str]:
    """The names of its class and of all that class's bases."""
    return {base.__name__ for base in type(instance).__mro__}
