"""The environments: text in, text out, with no model, clock or file."""
