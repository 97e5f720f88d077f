"""Generated from proto/maskd/v1 by `make proto`."""
