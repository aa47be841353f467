"""Supervised fine-tuning and REINFORCE for the trained planners."""
