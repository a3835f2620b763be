"""Users' chat logs, and the corpora that are made from them."""
