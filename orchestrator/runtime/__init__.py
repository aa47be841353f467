"""Acts on what the core decides: it commits the records, and then delivers the orders."""
