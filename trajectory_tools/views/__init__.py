"""How rows become training items: one file a view, and the readers that draw them."""
