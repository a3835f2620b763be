from llama_suffix.tasks import collection

ns = collection()
