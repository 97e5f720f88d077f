"""The measurements behind `maskd bench`, each beside xgrammar in process."""
