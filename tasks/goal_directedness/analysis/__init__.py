"""From the stored tables to goal-directedness."""
