"""What Hiraoka and Inui (2025) state in text or tables about their four models."""

_EVERY_MODEL = {"First character right": "over 94%", "Fifth character right": "over 70%"}
_LARGE_VOCABULARY = {
    "Embedding probe at N = 1": "over 80%",
    "Attention peak and breakthrough": "the same layer",
}

# By Hub name, in lower case.
PUBLISHED: dict[str, dict[str, str]] = {
    "meta-llama/meta-llama-3-8b": {
        "Eligible tokens": "19,724 of 128,256",
        "Whole word right": "94.41%",
        "Breakthrough depth": "about 0.45",
        **_EVERY_MODEL,
        **_LARGE_VOCABULARY,
    },
    "google/gemma-7b": {
        "Eligible tokens": "47,833 of 256,000",
        **_EVERY_MODEL,
        **_LARGE_VOCABULARY,
    },
    "qwen/qwen2.5-7b": {
        "Eligible tokens": "18,973 of 152,064",
        **_EVERY_MODEL,
        **_LARGE_VOCABULARY,
    },
    "llm360/amber": {
        "Eligible tokens": "6,130 of 32,000",
        "Whole word right": "58.86%",
        **_EVERY_MODEL,
        "Attention peak and breakthrough": "different layers",
    },
}
