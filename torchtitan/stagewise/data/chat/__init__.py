"""Conversations: rendered by the tokenizer's template, trained on the assistant's turns, and packed into samples."""
