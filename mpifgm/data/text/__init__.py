"""Text for a language model: documents or token ids, cut into examples of `data.context` tokens."""
