"""How each model family opens and closes a call, as its template writes and its parser reads."""
