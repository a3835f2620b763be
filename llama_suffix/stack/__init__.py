"""Every change to the pin or the patches. A command turns its request into steps, and one transaction runs them."""
