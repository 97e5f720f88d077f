"""Accuracy on tasks with no mask, with stock xgrammar and with maskd."""
