"""QK-clip: keeps attention logits bounded by scaling the weights of queries and keys."""

from polarmesh.qk_clip.clip import QKClip

__all__ = ["QKClip"]
