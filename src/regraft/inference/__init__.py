"""How each kind of model is loaded, evaluated and used to predict."""
