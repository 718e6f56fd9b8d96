"""Tables: their cells, their columns, and the sites' agreement on them."""
