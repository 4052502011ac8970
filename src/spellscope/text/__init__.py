"""Words, vocabularies and prompts."""
