"""Users' functions as traced programs: what identifies them, and what can be checked in them."""
