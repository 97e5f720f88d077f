"""Masks in an accelerator's memory. Imported only once one is used, since it needs torch."""
