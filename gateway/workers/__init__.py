"""Several gateway processes behind one port. Each episode belongs to one of them."""
