"""Training a causal language model on what it writes, for any client of the OpenAI chat API."""

try:
    from .batches import pack, token_log_probs
    from .endpoint import ChatEndpoint, Episode
    from .sampler import Sampler
    from .sequences import Completion, Token
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}. Run: pip install "asynctrain[llm]"') from None

__all__ = ["ChatEndpoint", "Completion", "Episode", "Sampler", "Token", "pack", "token_log_probs"]
