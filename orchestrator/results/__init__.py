"""Reading a run: its tables, status and reports."""
