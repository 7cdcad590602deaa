"""The one store: a ring of packed rows, and the compiled loops that index and copy them."""
