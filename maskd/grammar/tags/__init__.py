"""Structural tags: free text, with constrained parts between markers."""
