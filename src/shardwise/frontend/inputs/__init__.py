"""Reading and checking prompts: text, token ids, embeddings and images."""
